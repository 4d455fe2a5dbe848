"""How an attached peer is doing, for observers and for the line that `peermean launch` shows."""

import asyncio
import contextlib
import time
from pathlib import Path

from averaging.protocol.run.credit import ANONYMOUS, MOST_CREDIT
from averaging.protocol.run.history import View
from averaging.protocol.wire.report_messages import Report, RunReport
from averaging.roles.member import Session
from averaging.timeouts import REFRESH_SECONDS
from peers import files


def run_report(view: View, name: str, alone: str) -> RunReport:
    progress = view.shared
    samples = min(MOST_CREDIT, progress.credit.get(name or ANONYMOUS, 0.0))
    return RunReport(
        progress.position, name, view.activity, progress.order, samples, progress.credit, alone, progress.clipped
    )


async def keep_line(path: Path, session: Session) -> None:
    """Rewrite the file until the session closes."""
    before = time.monotonic(), 0, 0
    while roster := session.roster:
        now = time.monotonic(), *roster.total_traffic()
        seconds, up, down = (new - old for new, old in zip(now, before, strict=True))
        before = now
        mbit_a_byte = 8e-6 / max(seconds, REFRESH_SECONDS)
        line = line_for(session.report(), up * mbit_a_byte, down * mbit_a_byte)
        with contextlib.suppress(OSError), files.replacing(path, is_durable=False) as draft:  # the launcher may go
            draft.write_text(line, "utf-8")
        await asyncio.sleep(REFRESH_SECONDS)


def line_for(report: Report, mbit_up: float, mbit_down: float) -> str:
    run = report.run
    assert run is not None
    last = min((note for note in report.notes if not note.failure), key=lambda note: note.age, default=None)
    state = str(run.activity) + (f" {report.downloaded:.0%}" if report.downloaded is not None else "")
    parts = [state, f"step {report.step:,}"]
    if last:
        parts += [f"loss {last.loss:.4g}"] if last.loss is not None else []
        parts.append(f"{last.members} peer{'s' * (last.members != 1)}")
    if total := sum(run.credit.values()):
        parts.append(f"share {run.samples / total:.1%}")
    parts.append(f"Mbit/s {mbit_up:.1f} up {mbit_down:.1f} down")
    if run.alone:
        parts.insert(1, f"alone because {run.alone}")
    return ", ".join(parts)
