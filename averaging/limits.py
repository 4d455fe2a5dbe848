"""The most that peers may send or make each other hold, and why. Those of links and the DHT are in `peers.limits`."""

# Groups
MAX_GROUP = 64  # where every member talks to every other, because messages grow with the square
MAX_MEMBERS = 10_000  # of a round through hubs, which is the most that the simulator has run
LEAST_HUBS = 8  # so that a round survives the loss of several
MAX_HUBS = 32  # each is a link of every other peer
SPARE_HUBS = 8  # peers that everyone knows of, because they are next in line
BYTES_A_HUB = 64 << 10  # of the model. More hubs share the traffic, and a small model has none to share.
MAX_ASSISTANTS = 4  # in one group, besides its members: a few cover for each other
MAX_SEATS = MAX_MEMBERS + MAX_ASSISTANTS
MAX_VOTERS = MAX_GROUP + MAX_ASSISTANTS
MAX_BREAKS = 16  # that a position remembers. Each makes it beat the rounds that were given up there.
MAX_LINKED_PEERS = 10_240  # as many as a node has links
MAX_SHUNNED = 32  # the latest bans, which travel in every announcement

# What one member says. A plan repeats it for every seat, and must still fit one message.
MAX_TENSORS = 1 << 16
MAX_GATHER_BYTES = 128 << 10
MAX_TEMPLATE_BYTES = 256 << 10
MAX_OPTIONS_BYTES = 128 << 10  # of an optimizer's rates and the like: enough for 8,192 groups
MAX_METRICS = 64
MAX_NAME = 200  # characters
MAX_REASON = 1000  # characters

# A round
MAX_ATTEMPTS = 20  # aborts in a row, after which the cause will not pass by itself
MAX_REMEMBERED = 1024  # decisions and unused tickets, for members that ask after a long absence
MAX_EARLY_MESSAGES = 16  # from each peer that got the plan before us: more than one commit needs
MAX_BALLOT = 1 << 32  # so that a peer cannot use up the numbers
MAX_EARLY_BYTES = 128 << 20  # of chunks that come before their plan: several members' windows
WINDOW_BYTES = 16 << 20  # of contributions that wait at one reducer, which keeps a fast link busy
MAX_ASSISTED_BYTES = 16 << 30  # of tensors that an assistant lays out on a member's word
MAX_DEBTS_IN_MEMORY = 256 << 20  # of what an assistant has rounded away. More go to its disk.
MAX_PLAN_BYTES = 24 << 20  # of a large plan, packed or not
THIN_WINDOW_BYTES = 512 << 10  # of a slow member's contributions that wait at one reducer, ahead of the others'
RETAINED_BYTES = 256 << 20  # of contributions that a reducer keeps, so that it can take out a leaver's by itself
MAX_TUPLE_DEPTH = 16  # each level is unpacked by a call of its own

# A history
MAX_LAG = 8  # rounds that a peer may be behind where the swarm averages in groups, and still be in step
MAX_FAILED_ROUNDS = 20  # in a row, after which the cause will not pass by itself
MAX_STALE_ROUNDS = 4  # that a peer may miss and keep its work. With more, that work raises the loss for long.
USUAL_PERIODS = 4  # of work in one round. More would throw the outer momentum off, so it only sees one of them.
MAX_SKIPPED_STEPS = 10_000  # that a peer's scheduler makes up for at once, on another's word
MAX_DOWNLOADS = 3  # in a row, before a peer that is still behind sits out
MAX_FRUITLESS_FETCHES = 30  # in a row that gain nothing on the run, before a joiner sits out whatever its link
MAX_CHECK_INTERVAL = 128  # rounds between two checks for drift, once it keeps coming back
UNLIKE_CHECK_INTERVAL = 1024  # the same, where peers are known to round differently and each check costs a download
STATUSES_A_SECOND = 256  # with no news in them, between a peer and all its neighbours. A relay may carry them all.
MAX_PEER_NAME = 64  # characters, of what a run calls a peer
MAX_CREDITED = 32_768  # names. The samples of any more are counted together.
MAX_LR_SCALE = 1000.0  # more is a typing mistake

# Checks on members
SKETCH_VALUES = 16  # projections of each shard, so that no error hides from them all by chance
MAX_SKETCH_ROWS = 1024  # one for each reducer's part in each dtype and codec
SPOT_CHECKS = 20  # one round in so many is reduced twice, for a lie that is too small for a sketch
MAX_SEALS = 4096  # positions that a peer can bear witness to

# Data
MAX_BLOCKS = 4096  # of one pass: a bit each in gossip, and a peer that leaves takes at most one with it
MAX_DATASETS = 32  # whose passes a peer keeps track of
MAX_DATASET_SIZE = 1 << 60  # items, so that shuffling them fits 64 bits
MAX_BATCHES_A_STEP = 1 << 16  # that a callback feeds a swarm step, before its framework gets a turn
MAX_PASSES = 1 << 48  # so that a peer cannot use up the numbers

# A state
MAX_METADATA_BYTES = 8 << 20  # with the hashes, it must fit one message
MAX_STATE_TENSORS = 4 * MAX_TENSORS  # an optimizer keeps about three for each parameter
MAX_STATE_CHUNKS = 1 << 19  # 128 GiB, whose hashes fit one message
MAX_PIECES_AT_ONCE = 1024  # small tensors in one message
LEAST_LOG_BYTES = 1 << 20  # of rounds that are kept for joiners, however small the model
REPLAY_BYTES = 16 << 20  # of rounds in one answer, which the donor copies. One round always fits.
REPLAY_PARTS = 50_000  # tensors and credited names that one answer names, which must fit its metadata
MAX_TAIL_BYTES = 1 << 20  # of changed tensors that no round carries, because the others wait while they travel
STATE_ALLOWANCE = 16  # by default, a download may be this many times our own tensors: any optimizer fits
LEAST_STATE_LIMIT = 1 << 30  # for a peer whose own tensors say little about the state
KEPT_COPIES = 10  # by default, on a keeper's disk. They reach back to the run's start, ever further apart.
MAX_KEPT_COPIES = 256  # each is an open file, and a line in the keeper's report
MAX_DELETIONS = 2  # in a row, for room on a full disk. If that does not help, something else is filling it.
KEPT_CHECKPOINTS = 3  # of each origin, by `checkpoint --every`: the newest, and two in case the run has gone bad
MAX_SNAPSHOTS = 2  # each is a copy of the whole state, so further joiners share the newest
MAX_REPLAYS = 4  # answers from the log that a donor holds at once, each a copy of a round or more
MAX_DONORS = 4  # of a whole state at a time, because each makes a copy
MAX_LENDERS = 16  # of the common tensors, whose uplinks together fill most downlinks
LEAST_LENT_BYTES = 1 << 20  # of a model. A smaller one has come before the lenders' pairs would be open.
MAX_UNFOLLOWED_ROUNDS = 8  # that a keeper holds while it waits for the copy that they follow on
MAX_DONOR_CHANGES = 32  # in one download, which may start again with each

# Observers
MAX_NOTES = 32  # in a report, enough for the rounds between two looks
MAX_NOTE_REASON = 400  # characters
MAX_NAMED_RELAYED = 8  # in a report, of the members that its peer has no direct link to
MAX_DEPARTURES = 16  # in a report
CREDIT_REPORTERS = 3  # trainers that are asked for the whole list, which is the same on all
MAX_WATCHED = 128  # peers of one run that are dialed, each a link
MAX_WATCHED_RUNS = 16  # because anyone can name a run in the DHT
MAX_CONNECTIONS = 32  # to the dashboard, each a thread
MAX_CLIPS_BYTES = 16 << 10  # that say how a loop clips its gradients
MAX_BADGE_BYTES = 1024
MAX_BRIEF_NOTES = 2  # rounds, and as many failures, in the report of one among many
MANY_WATCHED = 32  # peers, past which most are asked for such a report
REPORTS_A_SECOND = 100  # that a watcher asks for, because a relay may carry them all
MAX_INCIDENTS = 96  # in a report: who was turned away, and whose recipe failed
MAX_CURVES = 16  # that the organiser's followers add to the dashboard, and as many again for all the others
MAX_READINGS = 64  # of those curves, that a peer holds until a watcher asks

# Recipes
MAX_RECIPE_BYTES = 64 << 20  # which every volunteer fetches from the server. Data belongs elsewhere.
MAX_RECIPE_FILES = 10_000
MAX_RECIPE_PATH = 1024  # characters
RECIPE_PIECE_BYTES = 256 << 10  # in one message
FAULTS_TO_FAIL = 2  # of a recipe on one machine, because a download may break once
MAX_FAULTS = 5  # in a row, after which `join` gives up
