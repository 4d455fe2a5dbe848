"""What `peermean checkpoint` does: it fetches a run's weights, and keeps the earlier files beside the newest."""

import contextlib
import glob
import os
import re
import shutil
from pathlib import Path

import torch

from averaging.limits import KEPT_COPIES
from averaging.protocol.run.positions import best_of
from averaging.protocol.run.progress import progress_in
from averaging.roles.observer import Observer
from averaging.transfer.archive import label_of
from averaging.transfer.download import Downloader, DownloadRequest, NoStateError
from averaging.transfer.image import Contents
from averaging.transfer.weights import Weights, unplaced
from peers import files


async def fetch(observer: Observer, downloader: Downloader, run: str, max_bytes: int) -> Weights:
    """Raises NoStateError with the reason."""
    if not observer.watched:
        await observer.roster.refresh()
    if observer.obstacle:
        raise NoStateError(f"a peer of that run is listed, but {observer.obstacle}")
    observer.take_exits()
    reports = [report for report in (await observer.poll()).values() if report]
    reported = [report.step or 0 for report in reports]
    state = await downloader.fetch(DownloadRequest(_checked, max_bytes, is_witnessed=any(each.run for each in reports)))
    metadata = state[0] if isinstance(state[0], dict) else {}
    step = metadata["step"] if type(metadata.get("step")) is int else max(reported, default=0)
    position = unplaced(step)
    with contextlib.suppress(ValueError):  # hivemind's classes keep no history
        position = progress_in(metadata).position
    schedule = {key: metadata[key] for key in ("groups", "scheduler", "pace") if key in metadata}
    return Weights(run, step, position, _named(state), schedule)


def saved_step(path: Path, run: str) -> int:
    """Return the step of this run's checkpoint at `path`, or -1 if that is not one."""
    with contextlib.suppress(ValueError):
        if (kept := Weights.header_of(path)).run == run:
            return kept.step
    return -1


def save_beside_earlier(found: Weights, path: Path) -> str:
    """Return why `found` was not saved, or an empty string. The file that it replaces stays, under another name."""
    try:
        kept = Weights.header_of(path)
    except ValueError:
        found.save(path)
        return ""
    is_kin = kept.position.origin and kept.position.origin == found.position.origin
    is_older = best_of([kept.position, found.position]) != found.position if is_kin else found.step < kept.step
    if kept.run == found.run and is_older:
        return f"the run is at step {found.step}, and {path} holds step {kept.step}"
    if (kept.run, kept.step, kept.position) != (found.run, found.step, found.position):
        _set_aside(kept, path.resolve())
    found.save(path)
    _prune(found, path.resolve())
    return ""


def _prefix(weights: Weights, path: Path) -> str:
    return f"{path.stem}.{label_of(weights.position) or 'unknown'}.step-"


def _set_aside(kept: Weights, path: Path) -> None:
    aside = path.with_name(f"{_prefix(kept, path)}{kept.step}{path.suffix}")
    with files.replacing(aside) as draft:
        try:
            draft.unlink()
            os.link(path, draft)
        except OSError:  # FAT and some network drives have no links
            shutil.copyfile(path, draft)


def _prune(newest: Weights, path: Path) -> None:
    """Only copies of the newest one's origin go, so no origin loses its last."""
    prefix = _prefix(newest, path)
    pattern = re.compile(rf"{re.escape(prefix)}(\d+){re.escape(path.suffix)}")
    found = (pattern.fullmatch(each.name) for each in path.parent.glob(f"{glob.escape(prefix)}*"))
    earlier = sorted((int(each[1]), each[0]) for each in found if each)
    for _, name in earlier[: 1 - KEPT_COPIES]:
        path.with_name(name).unlink(missing_ok=True)


def _named(state: Contents) -> dict[str, torch.Tensor]:
    metadata, tensors = state
    names = metadata.get("full_names", metadata.get("names")) if isinstance(metadata, dict) else None
    if isinstance(names, list) and all(isinstance(name, str) and name != "__metadata__" for name in names):
        with contextlib.suppress(ValueError):
            if len(named := dict(zip(names, tensors, strict=True))) == len(tensors):
                return named
    return {f"tensor {index}": tensor for index, tensor in enumerate(tensors)}


def _checked(state: Contents) -> Contents:
    for name, tensor in _named(state).items():
        if not tensor.is_meta and tensor.is_floating_point() and tensor.isnan().any():
            raise ValueError(f"its {name} holds NaN")
    return state
