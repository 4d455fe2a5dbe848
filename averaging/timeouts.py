"""How long the upper layers wait, in seconds, and why. Those of links and the DHT are in `peers.timeouts`."""

# Matchmaking
QUIET_SECONDS = 2.0  # a newcomer trusts its roster once nobody has arrived for this long
LINK_GRACE_SECONDS = 1.0  # for two followers to finish connecting to each other
STUCK_SECONDS = 12.0  # a peer may follow a frozen leader until its link to that one times out
LISTEN_SECONDS = 0.03  # for announcements on their way, since leaving the wrong leader costs a round trip
REDRAW_SECONDS = 3.0  # a leader that cannot seat its followers lets another try
ARRANGING_SECONDS = 5e-5  # for each follower, between two seatings of a large swarm: five times what one takes
FIRST_REPORT_SECONDS = 3.0  # a search says why it still waits, sooner than a person gives up
USUAL_START_SECONDS = 20.0  # between peers that were started together. A longer wait for them is worth a warning.
MAX_REPORT_SECONDS = 60.0  # and then ever more rarely, so that it does not fill the log
FIRST_BAN_SECONDS = 10.0  # short, because an honest peer with a bad moment gets it too
MAX_BAN_SECONDS = 3600.0  # bans double up to this, so a peer that has been mended gets back in

# The commit
BALLOT_GAP_SECONDS = 0.1  # voters start their ballots one after another, so that the first can finish
FIRST_BALLOT_RETRY_SECONDS = 0.5  # two round trips on a long link
MAX_BALLOT_RETRY_SECONDS = 4.0  # which leaves room for several ballots before DOUBT_SECONDS
ROUND_STALL_SECONDS = 600.0  # for a member that is alive, whose process may be busy or swapping
ROLL_CALL_SECONDS = 2.0  # between two checks that the plan reached everyone, when its leader sits elsewhere
DOUBT_SECONDS = 15.0  # from the first trouble after Ready until a member gives up: a link timeout and ballots
PARTING_SECONDS = 2.0  # our process may exit after a commit, so the others get this long to confirm it
LINGER_SECONDS = 120.0  # a voter that has given up still helps the others to decide

# A history
FIRST_STATUS_SECONDS = 10.0  # for the linked peers to say where they stand: by then a silent one has lost its link
ECHO_SECONDS = 2.0  # for the members to confirm that they know of a newcomer: a few round trips
STATUS_SECONDS = 0.25  # between two statuses with no news in them, where the others follow its steps
TAKEN_SECONDS = 0.02  # that news of a sampler waits for more, since a small dataset gives some with every index
MAX_STRAGGLER_SECONDS = 300.0  # however slow a peer claims to be
APPROACH_SECONDS = 1.0  # a joiner whose last fetch took less will be level in a moment, so rounds wait for it
DONOR_RETURN_SECONDS = 30.0  # for the only donor to come back after a broken link, before a joiner gives it up
FIRST_SIT_OUT_SECONDS = 2.0  # after downloads that failed, since each try costs the donors a copy
TOO_SLOW_SECONDS = 120.0  # before a peer whose link could not gain on the run tries again
MAX_SIT_OUT_SECONDS = 300.0  # the pause doubles up to this
FLUSH_STRAGGLER_WAITS = 24  # times min_matchmaking_time, for a peer that neither trains nor flushes: it may evaluate
KEEPER_START_SECONDS = 2.0  # at the end of a flush, for a keeper to say that it has begun its last copy
LAST_COPY_SECONDS = 1800.0  # and for that copy to end: several GB on a home uplink
WAITING_REPORT_SECONDS = 10.0  # then a flush, or a peer that must not start the run, says what it waits for

# The quorum
QUORUM_GRACE_SECONDS = 3.0  # for a link to reopen or a voter to prove gone, before a peer trains on without rounds
RECOUNT_SECONDS = 0.5  # between two counts of the votes while they do not suffice, and two requests for those missing
REJOIN_SECONDS = 15.0  # for the last members to dial a voter again after its own outage, as `RETURN_SECONDS` allows
LAST_RESORT_SECONDS = 600.0  # for silent peers, before a run goes on without them: longer than a router's restart

# Checks on members
CONFIRM_SECONDS = 60.0  # for the other voters to see a lie for themselves, before the round is aborted anyway
WITNESS_LAG_SECONDS = 2.0  # for a witness to learn of the round that a donor has just applied

# Pacing the all-reduce
LEAST_MEASURED_SECONDS = 0.08  # a shorter round says more about buffers than about the link
QUEUE_SECONDS = 0.005  # of data that waits on a paced link, to keep it busy between two acknowledgements
LEAD_SECONDS = 0.15  # how far contributions run ahead of the means, besides the round trips
CHUNK_SECONDS = 0.005  # on the slowest link, because the last chunk's way there and back overlaps with nothing
CODED_CHUNK_SECONDS = 0.012  # longer, because coding has a cost for each chunk
PAIR_CHUNK_SECONDS = 0.04  # longer still, because two members have no links to keep abreast
LEAST_SAVED_SECONDS = 0.5  # of a round, for homes to reduce: their audit takes a few round trips
DEPARTURES_SECONDS = 900.0  # over which an assistant counts the members that leave
HOLD_UP_SECONDS = 2.0  # that slow members may cost the others, beyond twice the others' own time
LOOK_SECONDS = 0.02  # between two looks at a link's queue, while a slow member sends or is waited for
LEAST_SILENCE_SECONDS = 3.0  # before a member counts as frozen, however short the rounds: two heartbeats are lost
SUSPICION_SECONDS = 0.5  # a reducer that waits this long for one member blames it for a timeout

# State transfer
PRIORITY_SECONDS = 3.0  # for the other donors' answers once one has come, and for a piece before another donor is asked
DONOR_STALL_SECONDS = 20.0  # longer than SAFEPOINT_SECONDS, so that a busy donor can say why it failed
SLOW_PIECE_SECONDS = 20.0  # beyond that for a piece, which takes so long at 0.1 Mbit/s
HELD_PIECE_SECONDS = 900.0  # for a piece that trickles in, while its donor's uplink serves a round
IN_FLIGHT_SECONDS = 0.5  # of a donor's pieces that are asked for ahead, which is how long a slow one holds up the end
LEAST_STALL_SECONDS = 4.0  # however short the user's timeout, a donor needs time to pause and to copy
FIRST_PROGRESS_SECONDS = 2.0  # a shorter download needs no progress report
PROGRESS_SECONDS = 5.0  # between two lines about a download
REDRAW_BAR_SECONDS = 0.2  # between two drawings of its bar, which hold up the event loop
LEASE_SECONDS = 120.0  # a donor frees a snapshot that its joiner has not asked about for this long
SAFEPOINT_SECONDS = 15.0  # for a trainer to come between two steps, where its state can be copied
NEXT_STEP_SECONDS = 2.0  # a trainer that takes no step for this long is idle, and is copied at once
PARKING_SECONDS = 1.0  # a trainer waits this long for the copy to begin, in case that needs its lock

# Threads and ranks
RANK_WAIT_SECONDS = 600.0  # for another rank to make the same call, which is what NCCL allows by default
LOCK_WARNING_SECONDS = 10.0  # a data_lock that is held this long is probably held while waiting for us
EXIT_SECONDS = 5.0  # at exit, for a thread that is inside torch, which would abort the process
POLL_SECONDS = 0.05  # for what cannot wake us: a user's lock, a signal, a child's exit
WAKE_SECONDS = 0.5  # a trainer that waits for news looks this often whether its node has stopped

# Assistants, keepers and observers
SPEC_SECONDS = 5.0  # for a member to describe its tensors, before another is asked
ASSIST_RETRY_SECONDS = 0.2  # so that an assistant that cannot help does not spin
KEEP_SECONDS = 300.0  # by default, between two of a keeper's copies: each costs a trainer an upload of the state
LATE_COPY_SECONDS = 60.0  # that a copy may take, beyond twice the time between two, before `status` calls it old
KEEP_RETRY_SECONDS = 2.0  # after a copy that failed. It doubles, up to the usual time.
REPORT_SECONDS = 2.0  # for a peer's report, after which it is shown as silent
DISCOVERY_SECONDS = 5.0  # between two DHT lookups of the runs' names
REQUEST_SECONDS = 10.0  # for a browser's request, so that idle connections do not use up the seats
RATE_SECONDS = 20.0  # over which samples a second are counted, or the last two counts if they are further apart
WAITING_SECONDS = 300.0  # over which a peer's share of waiting fades, which should span a period between rounds
COUNT_SECONDS = 0.25  # between two such counts, which bounds their number

# Commands
REFRESH_SECONDS = 1.0  # between two looks at a run, in a terminal or for the dashboard
INTERRUPT_SECONDS = 10.0  # for trainers to save and leave after Ctrl-C, before they are killed
LOGGED_LINE_SECONDS = 60.0  # between two lines about a trainer, where there is no terminal to redraw one
STALL_SECONDS = 30.0  # with no step, before the dashboard warns. A run with slower steps gets longer.
SAVE_HISTORY_SECONDS = 5.0  # between two writes of the dashboard's history
RESTART_SECONDS = 1.0  # so that a script that crashes at once does not spin
FOLLOW_SECONDS = 0.5  # between two looks of a follower, for each second between two of the dashboard
RETELL_SECONDS = 600.0  # without the same refusal, before the next one is an event again
CRASH_SECONDS = 600.0  # that a crash is shown as a warning, unless that peer comes back
PULSE_SECONDS = 0.5  # between two looks of a node at its own clock
AWAY_SECONDS = 4.0  # between two of those, before the node counts as having been frozen
SETTLE_SECONDS = 25.0  # after that, for its peers to notice, to dial again and to report

# Recipes
UPGRADE_SECONDS = 600.0  # for all trainers to reach their next step, and to end the old recipe on one model
TRIAL_SECONDS = 600.0  # that a recipe must have trained for before it can no longer be backed out
TRIAL_POLL_SECONDS = 5.0  # between two looks at that time
DESK_SECONDS = 60.0  # for the server's answer, which may be a piece of a recipe on a thin link
LOOK_AGAIN_SECONDS = 10.0  # between two visits of `join` to the server, while it waits for a recipe
SILENT_SCRIPT_SECONDS = 60.0  # between two such visits while a script has not attached, and so would hear no news
FIRST_PAUSE_SECONDS = 1.0  # before `join` tries again
MAX_PAUSE_SECONDS = 300.0  # that pause doubles up to this
LEAVE_SECONDS = 120.0  # for a trainer to hand its state to the keeper, when the volunteer's hours end

# The local swarm
PEER_FUNCTION_SECONDS = 120.0  # by default, for a peer's function: only a hang takes so long
TEST_SECONDS = 300.0  # by default, for a whole test
PEER_EXIT_SECONDS = 20.0  # for a process that has finished to exit by itself
COMMAND_SECONDS = 30.0  # for a busy process to confirm a change to its network
STACK_SECONDS = 2.0  # for a process to write its stacks
DRAIN_SECONDS = 0.05  # for the messages that were let through before a fault to leave
WITNESS_SECONDS = 2.0  # after one peer fails, for the others to say what they saw
