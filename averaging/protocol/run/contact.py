"""Whether enough of the last round's voters are in sight for this peer's next round to count."""

from collections.abc import Collection

from averaging.limits import LEAST_HUBS, MAX_ASSISTANTS, MAX_LINKED_PEERS, MAX_VOTERS
from averaging.protocol.run.electorate import NOBODY_YET, Electorate, is_quorum
from averaging.protocol.run.news import Gone, Gossip, Linked, StatusHeard, Unlinked
from averaging.protocol.run.positions import Position
from averaging.protocol.run.progress import Rules

NO_ORGANISER = "it has met neither the run's server nor one of the organiser's trainers"


class Contact:
    """The leader of a round counts the votes. This only says whether it is worth asking for one."""

    def __init__(self, me: str, rules: Rules) -> None:
        self.linked: dict[str, Linked] = {}
        self.earlier_voters: tuple[str, ...] = ()  # before this peer loaded a state that names none
        self.me = me
        self._rules = rules
        self._gone: dict[str, None] = {}
        self._is_dialable = True
        self._assistants: list[str] = []  # the latest that this peer has met
        self._met: dict[str, Position] = {}  # where members that can vote last stood, also if they have fallen silent

    def on_news(self, news: Gossip) -> None:
        match news:
            case Linked(peer):
                self.linked[peer] = news
                self._is_dialable = news.is_dialable
                self._gone.pop(peer, None)
                if news.is_assistant and peer not in self._assistants:
                    self._assistants = [*self._assistants[1 - MAX_ASSISTANTS :], peer]
            case Unlinked(peer):
                self.linked.pop(peer, None)
            case StatusHeard(peer, status) if (
                (link := self.linked.get(peer)) and link.can_vote and not link.is_assistant
            ):
                if peer in self._met or len(self._met) <= LEAST_HUBS:
                    self._met[peer] = status.position
            case Gone(peer):
                self._met.pop(peer, None)
                self._gone[peer] = None
                if len(self._gone) > MAX_LINKED_PEERS:
                    del self._gone[next(iter(self._gone))]

    @property
    def sees_organiser(self) -> bool:
        return any(each.is_organisers for each in self.linked.values())

    @property
    def _sees_assistant(self) -> bool:
        return any(each.is_assistant for each in self.linked.values())

    @property
    def _sees_host(self) -> bool:
        """Whether this peer, or one that it is linked to, accepts connections and takes part in rounds."""
        return self._is_dialable or any(each.can_vote for each in self.linked.values())

    def founders(self, position: Position) -> Electorate:
        """Return who stands in for the voters until the first round. Past a few members, not all are linked."""
        met = self._met if len(self._met) < LEAST_HUBS else {}
        if position.rounds and not self._assistants:
            # A loaded state does not say who voted for its last round, so any one of these may be a quorum by itself.
            level = [peer for peer, theirs in met.items() if theirs == position or theirs.is_after(position)]
            silent = {*self.earlier_voters, *level} - {self.me, *self.linked, *self._gone}
            if silent:
                return Electorate(tuple(sorted(silent))[:MAX_VOTERS])
        others = [peer for peer, theirs in met.items() if theirs == position]
        if not (others or self._assistants or self.earlier_voters):
            return NOBODY_YET
        own = [self.me] if self._is_dialable else []
        voters = dict.fromkeys([*self.earlier_voters, *sorted(self._assistants), *sorted(others + own)])
        return Electorate(tuple(voters)[:MAX_VOTERS], has_assistant=bool(self._assistants))

    def remaining(self, electorate: Electorate, unfit: Collection[str] = ()) -> Electorate:
        return electorate.without(self._gone).without(unfit)

    def decides_alone(self, electorate: Electorate) -> bool:
        """An assistant that is there should become a voter, so that a peer which is cut off later cannot go on."""
        return set(electorate.voters or ()) <= {self.me} and not (self._sees_assistant or self.problem(electorate))

    def needs_host(self, electorate: Electorate) -> bool:
        """Return whether other clients may hold this position. They cannot hear of each other, so all must wait."""
        return electorate.has_assistant or self._sees_assistant or not set(electorate.clients) <= {self.me}

    def problem(self, electorate: Electorate) -> str:
        """Return why no quorum is in sight, or an empty string. `electorate` is what `remaining` gives."""
        if voters := electorate.voters:
            absent = [each for each in voters if each != self.me and each not in self.linked]
            if is_quorum(voters, set(voters).difference(absent)):
                return ""
            return f"it has no link to {len(absent)} of the last round's {len(voters)} voter(s), such as {absent[0]}"
        if self._rules.is_volunteer and not self.sees_organiser:
            return NO_ORGANISER if voters is None else "the run's server has gone"
        if electorate.has_assistant and not self._sees_assistant:
            return "the run's assistant has gone"
        if self._sees_host:
            return ""
        if self._rules.is_volunteer:  # other volunteers, whom it cannot see, would each make a history of their own
            return "it accepts no connections, and the run has no assistant: its server needs --assist"
        if voters is None or not self.needs_host(electorate):
            return ""
        return "all the peers that accept connections have gone"

    def allows_last_resort(self, electorate: Electorate, *, can_train_on: bool) -> bool:
        """Clients that have only lost their assistant would each go on alone, and all but one would lose that work."""
        assistants = [each for each in self.linked.values() if each.is_assistant]
        if self._rules.has_organiser:
            return any(each.is_organisers for each in assistants)
        return self._sees_host or not (electorate.has_assistant and can_train_on)
