"""What `peermean checkpoint` does: it fetches a run's weights, and keeps the earlier files beside the newest."""

import contextlib
import glob
import itertools
import math
import os
import re
import shutil
from pathlib import Path
from typing import Any

import msgspec
import torch

from averaging.limits import KEPT_CHECKPOINTS
from averaging.protocol.run.positions import best_of
from averaging.protocol.run.progress import Progress, progress_in
from averaging.protocol.wire.state_messages import Manifest
from averaging.roles.observer import Observer
from averaging.tensors import trees
from averaging.transfer import shelf
from averaging.transfer.archive import label_of
from averaging.transfer.download import Downloader, DownloadRequest, NoStateError
from averaging.transfer.image import Contents, Image
from averaging.transfer.state import LooseState, as_value_error
from averaging.transfer.stored import StoredImage
from averaging.transfer.weights import Weights, unplaced
from peers import files

LOOSE_BYTES = 48 << 20  # in base 64 they fit the header of a safetensors file, which has at most 100 MB
_SCHEDULE = ("groups", "scheduler", "pace", "script")


async def fetch(observer: Observer, downloader: Downloader, run: str, max_bytes: int) -> Weights:
    """Raises NoStateError with the reason."""
    if not observer.watched:
        await observer.roster.refresh()
    if observer.obstacle:
        raise NoStateError(f"a peer of that run is listed, but {observer.obstacle}")
    observer.take_exits()
    reports = [report for report in (await observer.poll()).values() if report]
    reported = [report.step or 0 for report in reports]
    request = request_for_weights(max_bytes, is_witnessed=any(each.run for each in reports))
    return weights_in(await downloader.fetch(request), run, max(reported, default=0))


def request_for_weights(max_bytes: float, *, is_witnessed: bool) -> DownloadRequest[Contents]:
    return DownloadRequest(_checked, max_bytes, is_common=True, allocate=_ModelOnly, is_witnessed=is_witnessed)


class _ModelOnly(Image):
    """It does without the tensors of the optimizer and the strategy, which are most of a state."""

    def __init__(self, manifest: Manifest, max_bytes: float) -> None:
        super().__init__(manifest, max_bytes)
        blanks = [torch.empty(shape, dtype=dtype, device="meta") for dtype, shape in self.kinds]
        metadata, main = self._contents(blanks)
        wanted = list(main)
        with as_value_error():
            trees.pack(
                [metadata.get(key) for key in (*_SCHEDULE, "loose")] if isinstance(metadata, dict) else [], wanted
            )
        ids = set(map(id, wanted))
        self.missing = {index for index in self.missing if id(blanks[self.pieces[index].tensor]) in ids}


def from_keeper(path: Path, run: str | None, step: int | None) -> Weights:
    """Raises ValueError or OSError with the reason."""
    if path.is_dir():
        copy, state = shelf.load_from(path, run, math.inf if step is None else step)
    else:
        state = (copy := StoredImage.open(path)).load()
    if run not in (None, copy.run):
        raise ValueError(f"it holds the run {copy.run}")
    if step is not None and copy.position.steps > step:
        raise ValueError(f"it is of step {copy.position.steps}")
    return weights_in(state, copy.run, copy.position.steps)


def weights_in(state: Contents, run: str, reported_step: int) -> Weights:
    metadata = state[0] if isinstance(state[0], dict) else {}
    step = metadata["step"] if type(metadata.get("step")) is int else reported_step
    place = Progress(unplaced(step))
    with contextlib.suppress(ValueError):  # hivemind's classes keep no history
        place = progress_in(metadata)
    schedule = {key: metadata[key] for key in _SCHEDULE if key in metadata}
    with contextlib.suppress(msgspec.ValidationError):
        schedule["loose"] = _smallest_of(msgspec.convert(metadata.get("loose"), LooseState))
    return Weights(run, step, place.position, _named(state), schedule, place.order)


def _smallest_of(loose: LooseState) -> dict[str, Any]:
    """Large buffers that are not persistent are masks and caches, which every peer makes alike."""
    tensors = [pair for pair in loose.tensors.items() if isinstance(pair[1], torch.Tensor) and not pair[1].is_meta]
    tensors.sort(key=lambda pair: pair[1].nbytes)
    totals = itertools.accumulate(each.nbytes for _, each in tensors)
    kept = dict(pair for pair, total in zip(tensors, totals, strict=True) if total <= LOOSE_BYTES)
    return {"tensors": kept, "extras": loose.extras}


def kept_in(path: Path) -> Weights | None:
    """Return the header of the checkpoint there, if there is any file. Raises ValueError for one that is not ours."""
    if not (path.exists() and path.stat().st_size):
        return None
    try:
        return Weights.header_of(path)
    except ValueError:
        raise ValueError(
            f"{path} exists, and is not a checkpoint that this release can read. Choose another name"
        ) from None


def save(found: Weights, path: Path) -> Path | None:
    """Return the new name of the checkpoint that was there, unless that held the same."""
    path = path.resolve()
    kept = kept_in(path)
    aside = _set_aside(kept, path) if kept and not _holds(path, kept, found) else None
    found.save(path)
    return aside


def save_if_newer(found: Weights, path: Path) -> str:
    """For a series of them. Return why `found` was not saved, or an empty string."""
    if (kept := kept_in(path)) and kept.run == found.run:
        is_kin = kept.position.origin and kept.position.origin == found.position.origin
        if best_of([kept.position, found.position]) != found.position if is_kin else found.step < kept.step:
            return f"the run is at step {found.step}, and {path} holds step {kept.step}"
    save(found, path)
    _prune(found, path.resolve())
    return ""


def _holds(path: Path, kept: Weights, found: Weights) -> bool:
    with contextlib.suppress(ValueError):
        is_same_place = (kept.run, kept.step, kept.position) == (found.run, found.step, found.position)
        return is_same_place and Weights.load(path).fingerprint() == found.fingerprint()
    return False


def _prefix(weights: Weights, path: Path) -> str:
    generation = f"-{weights.position.generation}" if weights.position.generation else ""
    return f"{path.stem}.{label_of(weights.position) or 'unknown'}{generation}.step-"


def _set_aside(kept: Weights, path: Path) -> Path:
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    names = (path.with_name(f"{_prefix(kept, path)}{kept.step}{each}{path.suffix}") for each in suffixes)
    aside = next(each for each in names if not os.path.lexists(each))
    with files.replacing(aside) as draft:
        try:
            draft.unlink()
            os.link(path, draft)
        except OSError:  # FAT and some network drives have no links
            shutil.copyfile(path, draft)
    return aside


def _prune(newest: Weights, path: Path) -> None:
    """Only copies of the newest one's origin go, so no origin loses its last."""
    prefix = _prefix(newest, path)
    pattern = re.compile(rf"{re.escape(prefix)}(\d+)(?:-\d+)?{re.escape(path.suffix)}")
    found = (pattern.fullmatch(each.name) for each in path.parent.glob(f"{glob.escape(prefix)}*"))
    earlier = sorted((int(each[1]), path.with_name(each[0]).stat().st_mtime, each[0]) for each in found if each)
    for *_, name in earlier[: 1 - KEPT_CHECKPOINTS]:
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
