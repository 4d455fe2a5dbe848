"""How a run moves to a new recipe: the old trainers end on one model, and only then do the new ones begin."""

from averaging.errors import AveragingError, RunUpgradedError
from averaging.protocol.run import actions, news
from averaging.protocol.run.actions import Procedure
from averaging.protocol.run.positions import Status
from averaging.protocol.run.situation import Situation
from averaging.timeouts import LAST_COPY_SECONDS, UPGRADE_SECONDS, WAITING_REPORT_SECONDS

FIRST_RECIPE = 1  # which is no upgrade, so trainers that were started by hand go on beside it


class Upgrade:
    """The rest of the history does not see the members that run another recipe.

    :ivar recipe: this peer's. A script that was started by hand stands in for the one that the run had then.
    """

    def __init__(self, known: Situation) -> None:
        self.recipe = max(FIRST_RECIPE, known.rules.recipe)
        self.published = 0
        self.strangers: dict[str, Status] = {}
        self._known = known
        self._has_entered = False

    @property
    def is_due(self) -> bool:
        return self.published > self.recipe

    @property
    def is_overtaken(self) -> bool:
        """Whether the new recipe trains already."""
        return any(each.recipe == self.published and not each.is_loading for each in self.strangers.values())

    def on_published(self, recipe: int) -> None:
        self.published = max(self.published, recipe)
        if not (self._known.rules.recipe or self._has_entered):
            self.recipe = max(self.recipe, recipe)

    def sifted(self, event: news.News) -> list[news.News]:
        """Return what the rest of the history is to make of it."""
        if isinstance(event, news.MemberDown):
            self.strangers.pop(event.peer, None)
        if not isinstance(event, news.StatusHeard):
            return [event]
        peer, is_member = event.peer, event.peer in self._known.others.members
        if event.status.recipe != self.recipe and (is_member or peer in self.strangers):
            self.strangers[peer] = event.status
            return [news.MemberDown(peer, has_left=True)] if is_member else []
        return [news.MemberUp(peer, is_keeper=False), event] if self.strangers.pop(peer, None) else [event]

    def enter(self) -> Procedure[None]:
        """Wait for the old recipe's last round, and for its state to be on offer."""
        known = self._known
        began = known.now
        report_at = began + WAITING_REPORT_SECONDS
        if any(each.position.rounds for each in self._older()):
            known.rules.may_start_run = False  # they may take the only copies with them while they restart
        while not self.is_due and known.now < (until := began + self._patience()):
            if report_at and known.now >= report_at:
                report_at = 0.0
                yield actions.Warn(f"This peer waits for the others to leave the recipe before number {self.recipe}.")
            else:
                yield actions.Wait(min(until, report_at or until))
        self._has_entered = True
        if self.is_due:
            raise RunUpgradedError(f"The run has moved on from recipe {self.recipe} to recipe {self.published}.")
        if known.rules.is_volunteer and not known.rules.recipe and self.published > FIRST_RECIPE:
            raise AveragingError(
                f"The organiser has upgraded this run to recipe {self.published}, so this script may be out of date. "
                "Give your invitation to `peermean join`, which fetches that recipe."
            )

    def _older(self) -> list[Status]:
        return [each for each in self.strangers.values() if each.recipe < self.recipe and not each.is_away]

    def _patience(self) -> float:
        others, older = self._known.others, self._older()
        if any(not each.is_loading for each in others.latest.values()):
            return 0.0
        copies = [each.position for each in others.offers().values()]
        if others.keepers and any(each.has_flushed and all(map(each.position.is_after, copies)) for each in older):
            return UPGRADE_SECONDS + LAST_COPY_SECONDS
        return UPGRADE_SECONDS if any(not each.has_flushed for each in older) else 0.0
