"""The most that another machine may make a node read, hold or do, and why."""

# Messages
MAX_GREETING = 4096  # it is read before the peer has shown an access key
MAX_PACKET = (1 << 20) + 4096  # a chunk of 1 MiB with its headers
MAX_RECORDS = 256  # in one packet, so that reading it is quick
MAX_MESSAGE = 32 << 20  # the largest plan or manifest
MAX_BACKLOG_BYTES = 4 * MAX_MESSAGE  # of control messages that wait for a peer to read

# Links
MAX_LINKS = 10_240  # in a run: a hub's, to the largest round and some observers
CROWDED_LINKS = 256  # past which a peer asks for rarer heartbeats
SPARE_LINKS = 32  # that members cannot take, so that assistants, keepers and observers get into a full run
SPARE_DESCRIPTORS = 256  # that links cannot take: for handshakes, files and the dashboard
MAX_HANDSHAKES = 64  # at once, each way. More who dial wait their turn, up to MAX_LINKS.
MAX_HANDSHAKES_WITH_ONE_PEER = 2  # each way: a new one may overlap one that is failing
MAX_CONNECTIONS = 16_384  # of the daemon: the links of several runs
MAX_STRANGERS = 256  # connections to the port for tensors that have yet to show a token. The oldest gives way.
MAX_STRIPES = 32  # TCP connections of one link: enough for 50 Mbit/s at 0.5% loss and 100 ms
MAX_UNREAD = 16 << 20  # bytes that one link may send ahead of what has been read: twice the largest window

# Pairs, which are links between two members through a broker
MAX_PAIRS = 1024  # of one member, each a descriptor if it is direct
FIRST_HOMES = 8  # that are all paired at once. In a larger run, pairs are made as rounds and joins need them.
MAX_BROKERED = 64  # punches at once, each two descriptors of the broker
MOST_PUNCHES = 128  # of one member at once, each at up to three addresses
PUNCHES_A_SECOND = 8.0  # once those are used up
MAX_PUNCH_DIALS = 4  # of one address in one punch

# Invitations
MAX_PERSON_NAME = 64  # characters
MAX_DECREES = 8192  # subjects in one run, which all travel when a link opens
MAX_DECREE_CONTENT = 128  # bytes
MAX_REGISTERED = 32_768  # invitations, links and seats of one run, which all fit one message
MAX_RENEWALS = 16  # links that a seat remembers, so that moving to a new one frees no seat of an old one
MAX_APPLICANTS = 256  # that are linked with only a link to show, which may be public. The oldest gives way.
MAX_TURNED_AWAY = 32  # that are remembered by name, and as many again that showed none
MAX_BARRED = 4096  # peers that were caught lying

# Addresses, which anyone can list
MAX_HINTS = 16_384  # peers whose addresses are kept
MAX_INTRODUCED = 128  # peers in one introduction: the most hubs, those who stand in for them, and the helpers
CROWDED_PAGE = 32  # entries of a run in the DHT, past which only hubs and helpers add theirs
MAX_HEARSAY = 512  # of those, the peers that only a third party has named
MAX_ADDRESSES = 8  # for one peer: IPv4 and IPv6 on a few interfaces
MOST_FAILED_DIALS = 256  # of all strangers together, so that false records cannot aim us at others
FAILED_DIALS_A_SECOND = 2.0  # once those are used up
MAX_RECORD_BYTES = 2560  # a key, a signature and the addresses
MAX_PUBLIC_KEY = 1024  # RSA with 4,096 bits fits
MAX_RUNS = 64  # names that are read from the DHT
MAX_RUN_NAME = 200  # characters

# Dialing back, which makes a node connect for somebody else
MAX_PORTS = 4  # in one request
MAX_DIAL_BACK_BYTES = 512  # of a request or its answer
MAX_DIAL_BACKS = 240  # in a minute
MAX_DIAL_BACKS_FOR_ONE_PEER = 12  # in a minute

# Relaying, where what a peer does not read waits in our memory. More is dropped, as on a link that closed.
MAX_OBSERVERS = 16
MAX_GUESTS = MAX_LINKS  # as many as a node has links
MAX_BACKLOG_FOR_ONE = 40 << 20  # the largest message, and some pieces of a state
MAX_BACKLOG = 128 << 20  # for all peers together
