"""What is known of a run. These records are also the JSON that `status` and the dashboard give out."""

import msgspec


class Round(msgspec.Struct):
    id: str
    seconds_ago: float
    seconds: float
    members: int
    loss: float | None
    failure: str | None
    step: int | None = None
    has_bad_loss: bool = False  # a member has reported NaN or infinity


class KeptCopy(msgspec.Struct):
    step: int | None  # None while there is none
    seconds_ago: float | None
    problem: str | None
    keeper: str | None = None
    is_old: bool = False  # it should have been replaced by now
    unreadable: str | None = None  # names the files that the keeper has passed over
    steps: list[int] = []  # of all its copies, which a rollback can go to


class Rollback(msgspec.Struct):
    generation: int  # which counts the rollbacks
    step: int
    time: float | None = None  # seconds since 1970


class RecipeStatus(msgspec.Struct):
    number: int
    time: float  # when it was published
    digest: str
    restores: int | None  # the earlier number that had these files, if the one before this was backed out


class Member(msgspec.Struct):
    """Of a round."""

    id: str
    name: str | None
    delivered: float
    loss: float | None
    is_clipped: bool
    is_suspect: bool  # its loss has been well above the median for several rounds


class Trouble(msgspec.Struct):
    name: str | None
    cause: str
    seconds_ago: float
    recipe: int | None = None  # that has failed there


class Invited(msgspec.Struct):
    name: str
    state: str  # valid, expired or revoked
    expires: float | None  # seconds since 1970
    seats: int | None = None  # of a link
    taken: int | None = None
    link: str | None = None  # the name of the one that gave this seat


class Measured(msgspec.Struct):
    """What a follower has recorded."""

    name: str
    step: int
    value: float
    by: str = ""  # a volunteer's name, so that its curves cannot pass for the organiser's

    @property
    def label(self) -> str:
        return f"{self.name} ({self.by})" if self.by else self.name


class PeerStatus(msgspec.Struct):
    id: str
    role: str
    step: int | None = None
    lag: int | None = None  # steps behind the most advanced peer
    samples_per_second: float | None = None
    bytes_per_second: float | None = None
    last_round: Round | None = None
    rounds: int = 0
    failures: int = 0
    waiting: float | None = None  # the share of its time
    name: str | None = None
    state: str | None = None
    downloaded: float | None = None  # the share of the state that a joiner has
    alone: str | None = None  # why its last round had no other member, although it knows of some
    direct_links: int = 0  # to other members
    relayed_links: int = 0
    relayed_to: list[str] = []  # the first few of those members
    recipe: int | None = None  # that `peermean join` runs there
    delivered: float | None = None  # the part of its values that the last round took
    loss: float | None = None  # its own, in that round
    is_helper: bool = False  # it assists or keeps the run, and does not train


class Contributor(msgspec.Struct):
    name: str
    samples: float
    clipped_rounds: int = 0


class Departed(msgspec.Struct):
    id: str
    name: str | None
    cause: str | None  # None if it left by its own choice
    has_finished: bool
    has_crashed: bool = False  # so the cause is its script's error
    is_upgrading: bool = False


class Bottleneck(msgspec.Struct):
    peer: str
    cause: str
    remedy: str


class RunStatus(msgspec.Struct):
    name: str
    peers: list[PeerStatus]
    step: int | None
    loss: float | None
    samples_per_second: float | None
    rounds: list[Round]  # the latest first
    failures: list[Round]
    obstacle: str | None  # why no peer can be seen
    newest_copy: KeptCopy | None = None  # None if the run has no keeper
    bottleneck: Bottleneck | None = None  # a peer that holds the others back
    state: str = "empty"  # or locked, waiting, training, upgrading, paused, stopped or finished
    lr_scale: float = 1.0
    contributors: list[Contributor] = []  # the most samples first, with those who have left
    departures: list[Departed] = []  # since the last look
    leader: str | None = None  # the most advanced trainer
    lineage: str | None = None  # which a new run of the same name does not share
    keepers: list[KeptCopy] = []
    rollback: Rollback | None = None  # the last one
    members: list[Member] = []  # of the last round
    concerns: list[str] = []  # who harms the run, in words
    turned_away: list[Trouble] = []  # the latest first
    recipe: RecipeStatus | None = None
    recipe_faults: list[Trouble] = []
    invitations: list[Invited] | None = None  # which only the organiser's key can list
    measured: list[Measured] = []  # the oldest first
    entry: tuple[int, float] | None = None  # the step at which its oldest trainer came in, and how many seconds ago
