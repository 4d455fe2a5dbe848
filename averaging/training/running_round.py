"""One round of an attached peer, from its snapshot until it is accepted."""

import concurrent.futures
import os
from collections.abc import Callable

from averaging.errors import AveragingError
from averaging.protocol.run.positions import RoundRecord
from averaging.protocol.run.progress import Progress
from averaging.protocol.wire.messages import Plan, Seat
from averaging.roles.member import Session
from averaging.rounds import recording
from averaging.rounds.apply_queue import CommittedRound
from averaging.rounds.attempt import Work
from averaging.rounds.pending import RoundRequest
from averaging.rounds.records import record_of
from averaging.rounds.result import RoundResult
from averaging.settings import description_of
from averaging.training.round_log import Entry
from averaging.training.round_tensors import Means, RoundTensors
from averaging.transfer.state import LoggedRound

End = RoundRecord | AveragingError | None  # None if it was cancelled

MAX_TEMPLATES = 2  # any one will do, and they differ only in their step counts


class RunningRound:
    def __init__(self, session: Session, tensors: RoundTensors, request: RoundRequest, *, is_alone: bool) -> None:
        """A round that `is_alone` needs no network, and has committed already."""
        self.tensors = tensors
        self._session = session
        self._pending = None if is_alone else session.start(request)
        if is_alone:
            self._changes = tensors.own_changes()
            self._plan = Plan(os.urandom(16), (Seat(str(session.node.peer_id), bytes(16), request.begin.offer, 1.0),))
            self._result = RoundResult(self._plan, os.urandom(32))
            session.telemetry.note_round(self._plan, self._result)

    def when_ended(self, report: Callable[[End], None]) -> None:
        """`report` may be called at once, or later on any thread."""
        session = self._session
        if self._pending:
            self._pending.add_done_callback(lambda done: report(_end_of(session, done)))
        else:
            report(record_of(self._plan, self._result, session))

    def cancel(self) -> None:
        if self._pending:
            self._pending.cancel()

    def resize(self, min_size: int) -> None:
        if self._pending:
            self._session.resize(self._pending, min_size)

    def entry(self, before: Progress, record: RoundRecord) -> Entry:
        """Copy it for the log. That must come before `accept`, which changes its means."""
        if self._pending is None:
            means, templates = (
                recording.record_whole(self._changes | self.tensors.in_place()),
                [self.tensors.template()],
            )
        elif average := self._pending.result().average:
            means, templates = average.record(), list(dict.fromkeys(average.templates))[:MAX_TEMPLATES]
        else:
            raise self._pending.result().error or AveragingError("The round has already been applied.")
        plan, result = (self._plan, self._result) if self._pending is None else self._committed()
        logged = LoggedRound(
            before.after(record),
            record.samples,
            means,
            templates,
            [],
            before.groups,
            record.periods,
            record.claims[record.guide].clips,
            plan.round_id,
            dict(result.tally.gaps),
            sorted(result.tally.void),
            record.peers,
            record.is_final,
            description_of(self._session.compression.codec) if self._session.compression else "",
        )
        nbytes = recording.recorded_bytes(means) + sum(map(len, [*before.credit, *logged.gaps.values()]))
        names = len(before.credit) + len(before.clipped) + len(logged.gaps)
        return Entry(before.position, logged, nbytes, names + sum(len(part[0]) for part in means))

    def _committed(self) -> tuple[Plan, RoundResult]:
        assert self._pending is not None
        return self._pending.result().plan, self._pending.result().result

    @property
    def work(self) -> Work | None:
        """What it has offered, unless it has committed."""
        return self._pending.contents if self._pending else None

    def means(self) -> Means:
        """Return those of the replica's own tensors, by slot. That must come before `accept` too."""
        if self._pending is None:
            return self.tensors.in_place()
        return average.means() if (average := self._pending.result().average) else {}

    def accept(self) -> tuple[RoundResult, Means]:
        """Write the averages in place, and return the means of the strategy's own tensors."""
        if self._pending is None:
            return self._result, self._changes
        committed = self._pending.result()
        return committed.result, self._session.accept(committed)


def _end_of(session: Session, pending: concurrent.futures.Future[CommittedRound]) -> End:
    if pending.cancelled():
        return None
    if error := pending.exception():
        return error if isinstance(error, AveragingError) else AveragingError(f"The round failed: {error!r}")
    return record_of(pending.result().plan, pending.result().result, session)
