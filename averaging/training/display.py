"""How an attached peer is doing, for observers and for the line that `peermean launch` shows."""

import asyncio
import contextlib
import time
from pathlib import Path

from averaging.protocol.run.credit import ANONYMOUS, MOST_CREDIT
from averaging.protocol.run.history import History
from averaging.protocol.wire.report_messages import Activity, Place, Report
from averaging.roles.member import Session
from averaging.timeouts import REFRESH_SECONDS


def place_of(history: History, name: str, alone: str) -> Place:
    progress = history.to_share()
    samples = min(MOST_CREDIT, progress.credit.get(name or ANONYMOUS, 0.0))
    return Place(progress.position, name, _activity(history), progress.order, samples, progress.credit, alone)


async def keep_line(path: Path, session: Session) -> None:
    """Rewrite the file until the session closes."""
    before = time.monotonic(), 0, 0
    while membership := session.membership:
        now = time.monotonic(), *membership.roster.total_traffic()
        seconds, up, down = (new - old for new, old in zip(now, before, strict=True))
        before = now
        mbit_a_byte = 8e-6 / max(seconds, REFRESH_SECONDS)
        line = line_for(membership.report(with_credit=True), up * mbit_a_byte, down * mbit_a_byte)
        with contextlib.suppress(OSError):  # the launcher has gone
            draft = path.with_suffix(".part")
            draft.write_text(line, "utf-8")
            draft.replace(path)
        await asyncio.sleep(REFRESH_SECONDS)


def line_for(report: Report, mbit_up: float, mbit_down: float) -> str:
    place = report.place
    assert place is not None
    last = min((note for note in report.notes if not note.failure), key=lambda note: note.age, default=None)
    state = str(place.activity) + (f" {report.downloaded:.0%}" if report.downloaded is not None else "")
    parts = [state, f"step {report.step:,}"]
    if last:
        parts += [f"loss {last.loss:.4g}"] if last.loss is not None else []
        parts.append(f"{last.members} peer{'s' * (last.members != 1)}")
    if total := sum(place.credit.values()):
        parts.append(f"share {place.samples / total:.1%}")
    parts.append(f"Mbit/s {mbit_up:.1f} up {mbit_down:.1f} down")
    if place.alone:
        parts.insert(1, f"alone because {place.alone}")
    return ", ".join(parts)


def _activity(history: History) -> Activity:
    state = history.progress.order.state
    if history.catch_up.is_loading:
        return "joining"
    if state != "running":
        return state
    if history.is_flushing or history.has_flushed:
        return "finished" if history.has_flushed else "finishing"
    return "behind" if history.catch_up.is_away else "training"
