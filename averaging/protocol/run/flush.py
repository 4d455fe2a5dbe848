"""How a run ends on one model: each peer takes part in rounds, without training, until all the others flush too."""

from collections.abc import Callable

from averaging.errors import AveragingError, NoGroupError
from averaging.limits import MAX_FAILED_ROUNDS
from averaging.protocol.run import actions
from averaging.protocol.run.actions import Procedure
from averaging.protocol.run.history import History
from averaging.protocol.run.positions import Position, Status
from averaging.protocol.wire.fields import NEVER
from averaging.timeouts import KEEPER_START_SECONDS, LAST_COPY_SECONDS, UPGRADE_SECONDS, WAITING_REPORT_SECONDS

MAX_NAMED = 4


def flush(history: History, deadline: float, needed: int) -> Procedure[None]:
    """`needed` is how many rounds it takes the strategy to make the peers' models one."""
    history.known.is_flushing = True
    history.has_flushed = False
    try:
        yield from history.settle(deadline)
        yield from _final_rounds(history, deadline, needed)
        history.has_flushed = True
    finally:
        history.known.is_flushing = False
        history.insists_on_all = False
    yield from _wait_for_keepers(history, deadline)


def _final_rounds(history: History, deadline: float, needed: int) -> Procedure[None]:
    finals = 0  # rounds in a row in which every live peer flushed
    repeats = 0  # the same, whether or not somebody missed them
    while repeats <= MAX_FAILED_ROUNDS * needed:
        yield from _wait_to_be_needed(history, deadline)
        # What rounds do not average can still differ. One more round then compares it all, and repairs it.
        groups = history.known.progress.groups
        record = yield from history.hold_round(deadline, compares_all=finals >= needed)
        if record is None:
            raise AveragingError(
                f"flush() cannot load the swarm's state, so this model is behind: {history.catch_up.problem}."
            )
        awaited = history.awaited()
        if record.is_partial:  # the others are still training, in groups
            history.insists_on_all = False
            repeats += all(history.known.others.latest[peer].is_flushing for peer in awaited)
            continue
        is_final = record.is_final
        repeats = repeats + 1 if is_final else 0
        finals = finals + 1 if is_final and awaited.keys() <= record.claims.keys() else 0
        # Each round without a straggler would put it behind again, and shorten the wait for it.
        history.insists_on_all |= is_final and not finals
        if 0 < groups < record.groups:  # the newest group has yet to be averaged
            finals = 0
        if finals >= needed and len({claim.remainder for claim in record.claims.values()}) == 1:
            return
    raise AveragingError("flush() could not get all live peers into one round. The log says why.")


def end_recipe(history: History, needed: int) -> Procedure[None]:
    """Flush before an upgrade. A peer that the run may have gone on without holds no round, and just leaves."""
    if history.upgrade.is_overtaken or history.outage.bars_rounds:
        return
    deadline = history.known.now + UPGRADE_SECONDS
    try:
        yield from history.settle(deadline)
        if not history.catch_up.donors():
            yield from flush(history, deadline, needed)
    except AveragingError as error:
        yield actions.Warn(f"This peer leaves the old recipe without a last round: {error}")


def hand_over(history: History) -> Procedure[None]:
    """Before this peer leaves, have a keeper store the last round's state, unless a member that stays has it."""
    own = history.to_share().position

    def is_held() -> bool:
        staying = (each for each in history.known.others.latest.values() if each.was_seated and not each.is_leaving)
        return any(not own.is_after(each.position) and each.position.descends_from(own) for each in staying)

    if own.rounds:
        yield from _wait_for_keepers(history, NEVER, is_held)


def _wait_for_keepers(history: History, deadline: float, is_held: Callable[[], bool] = bool) -> Procedure[None]:
    """The process may exit next, and the final model is the one most worth keeping."""
    own = history.to_share().position
    began = history.known.now
    deadline = min(deadline, began + LAST_COPY_SECONDS)
    report_at = began + WAITING_REPORT_SECONDS

    def is_coming(status: Status | None) -> bool:
        """A keeper that has not begun by now has failed, or wants no such state."""
        if status is None or is_held() or status.position.is_after(own) or status.position.label == own.label:
            return False
        return status.is_copying or history.known.now < began + KEEPER_START_SECONDS

    while (
        own.is_trained and any(map(is_coming, history.known.others.keepers.values())) and history.known.now < deadline
    ):
        if history.known.now >= report_at:
            report_at = NEVER
            yield actions.Warn("This peer is waiting for the keeper to store the last model")
        else:
            ends = [deadline, report_at, began + KEEPER_START_SECONDS]
            yield actions.Wait(min(end for end in ends if end > history.known.now))


def _wait_to_be_needed(history: History, deadline: float) -> Procedure[None]:
    report_at = history.known.now + WAITING_REPORT_SECONDS
    statuses = history.known.others.latest
    while history.known.now < deadline:
        awaited = history.awaited()
        training = {peer: until for peer, until in awaited.items() if not _is_ready(statuses[peer])}
        if not training or any(_calls(statuses[peer], history.known.progress.position) for peer in training):
            return
        if history.known.now >= report_at:
            report_at = NEVER
            yield actions.Warn(f"flush() is waiting for peers that have not called it: {', '.join(training)}")
        else:
            yield actions.Wait(min(deadline, report_at, *training.values()))
    raise NoGroupError("flush() timed out, because other peers are still training. Every peer must call it.")


def _is_ready(status: Status) -> bool:
    """A round without a peer that is loading would only put it behind again."""
    return status.is_flushing and not (status.awaits_trainers or status.is_loading)


def _calls(status: Status, own: Position) -> bool:
    """Two peers that flush must not call each other with the news of a round that is over."""
    return status.is_in_round and not (status.is_flushing and status.position.rounds < own.rounds)
