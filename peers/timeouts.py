"""How long nodes and links wait, in seconds, and why."""

# A node
STARTUP_SECONDS = 30  # for the libp2p daemon, which is slow to start on a busy machine
DIAL_SECONDS = 5  # for one address to answer: several retries of TCP's first packet
BOOTSTRAP_SECONDS = 6.5  # for any initial peer: one dial, and a little more
STOP_SECONDS = 15.0  # for everything to close, so that a shutdown never hangs
CONNECT_SECONDS = 3.0  # to a port that may be behind a firewall, which drops packets silently
DIAL_BACK_SECONDS = 8.0  # for a helper to be dialed and to dial us back

# The DHT
DHT_SECONDS = 20  # for one lookup or store, which may meet several dead peers
RECORD_SECONDS = 3600  # until a record expires. That goes by wall clocks, which may be far apart.
RECENT_SECONDS = 900.0  # a record this young is probably of a live peer, even with clocks ten minutes apart
PUBLISH_SECONDS = 60.0  # between two renewals of our record, because those who store it come and go
LOOKUP_SECONDS = 60.0  # between two lookups: rare, because linked peers introduce each other
LONELY_LOOKUP_SECONDS = 2.0  # and often, while there is nobody to do that
RARE_LOOKUP_SECONDS = 120.0  # for a member that only follows the hubs, who tell it of every change
RETRACT_SECONDS = 0.5  # to take our record back as we leave, which is only a courtesy

# Dialing
FIRST_DIALS_SECONDS = 2.0  # for the listed peers to answer, before a run is entered without them
KNOCK_SECONDS = 3.0  # for a peer that will be refused to show itself, so that the organiser learns of it
LINKING_POLL_SECONDS = 0.005  # short beside a handshake, because a new peer waits for this
GREETING_SECONDS = 1.0  # for new links to say whom they know
HANDSHAKE_SECONDS = 10.0  # a few round trips, and a failed try at the direct route
FIRST_REDIAL_SECONDS = 0.25  # most broken links can be opened again at once
MAX_REDIAL_SECONDS = 30.0  # the pause doubles up to this
SERVER_REDIAL_SECONDS = 2.0  # and only up to this for an assistant or a keeper, without which a run may stand still
RETURN_SECONDS = 15.0  # for a live peer to be back after a break: that pause, a dial that fails, and a handshake
BUSY_REDIAL_SECONDS = 1.0  # for a peer that answered but refused for now
ALIVE_SECONDS = 300.0  # a peer counts towards the swarm's size for several renewals of its record
FULL_SECONDS = 12.0  # that a newcomer keeps asking a run that is full, whose dead links time out meanwhile
FULL_WARNING_SECONDS = 3600.0  # between two warnings of a peer that is full
UNWANTED_SECONDS = 30.0  # before we close a link to a former hub, in case it becomes one again
VERSION_MEMORY_SECONDS = 120.0  # a peer of another version is remembered across several redials
REJECTION_SECONDS = 2 * MAX_REDIAL_SECONDS  # a peer that turned us away counts against us until after the next try

# A link
KEEPALIVE_SECONDS = 20  # on an idle socket, well before the hastiest router forgets it
BURST_SECONDS = 0.02  # of a cap's traffic that may be made up for at once, because timers are late
SMALL_PACKET_DEBT_SECONDS = 0.5  # that acknowledgements may run ahead of a cap, so that data does not hold them up
STRANGERS_DEBT_SECONDS = 10.0  # that the DHT's callers may run ahead of their share of a cap
HEARTBEAT_SECONDS = 1.0  # often, so that several can be lost
CROWDED_HEARTBEAT_SECONDS = (
    4.0  # on a crowded peer, whose main cost they are. Its links may be silent that much longer.
)
SILENCE_SECONDS = 8.0  # longer than a hiccup of Wi-Fi or a held GIL, and short enough for a round to wait out
GOODBYE_SECONDS = 2.0  # for our last messages to leave
DUPLICATE_SECONDS = 1.5 * SILENCE_SECONDS  # by then a link to our own earlier life has timed out
QUEUE_SECONDS = 0.25  # the window grows while it adds less delay than this
TRICKLE_SECONDS = 1.5  # between two packets of a link that gives way to others
IDLE_SECONDS = 2.0  # after this long, the link may have become a slower one
PACKET_SECONDS = 0.008  # the least that a paced packet lasts, because each costs processor time whatever its size

# A link's paths
ECHO_SECONDS = 1.0  # until a path confirms what it has got, if nothing else goes back on it
PATH_SILENCE_SECONDS = 5.0  # before another path takes over, which is before the link would time out
FLOW_SECONDS = 0.05  # between two looks at TCP's state, while a link has much to send
LEAST_EPOCH_SECONDS = 0.4  # over which those looks are judged
LEAST_QUEUE_SECONDS = 0.003  # less delay than this is noise
SPARE_STRIPE_SECONDS = 20.0  # of sending with no lack of stripes, before a link tries one fewer
FIRST_STRIPING_PAUSE_SECONDS = 15.0  # after more stripes have brought nothing
MAX_STRIPING_PAUSE_SECONDS = 1800.0  # the pause doubles up to this

# Punching
PUNCH_SECONDS = 4.0  # for two of TCP's retries, and TLS
IPV6_LEAD_SECONDS = 0.3  # before IPv4 is dialed too
FIRST_REPUNCH_SECONDS = 15.0  # after a punch that failed
MAX_REPUNCH_SECONDS = 3600.0  # the pause doubles up to this, because a strict router stays strict
