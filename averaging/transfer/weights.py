"""A run's weights and their place in it, as a safetensors file."""

import base64
import contextlib
import dataclasses
import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import blake3
import safetensors
import safetensors.torch
import torch

from averaging.protocol.run.orders import NO_ORDER, Order
from averaging.protocol.run.positions import Position
from averaging.protocol.run.progress import Progress, progress_entries, progress_in
from averaging.tensors import trees
from averaging.transfer.state import as_value_error
from peers import files
from peers.text import printable

FORMAT_VERSION = "2"  # the first had no checksum


@dataclass(frozen=True)
class Weights:
    run: str
    step: int
    position: Position
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    schedule: dict[str, Any] = field(default_factory=dict)  # the optimizer's groups, the scheduler, and the loose state
    order: Order = NO_ORDER  # in force, which proves a rollback

    @classmethod
    def header_of(cls, path: Path) -> "Weights":
        """Return all but the tensors. Raises ValueError if `peermean checkpoint` did not write the file."""
        try:
            metadata = _metadata_of(path)
            if metadata["peermean_version"] not in ("1", FORMAT_VERSION):
                raise ValueError(f"it has format version {printable(metadata['peermean_version'])}. Upgrade peermean")
            run, step = metadata["run"], int(metadata["step"])
        except (OSError, safetensors.SafetensorError) as error:
            raise ValueError(f"it cannot be read ({printable(error)})") from error
        except KeyError:
            raise ValueError(
                "`peermean checkpoint` did not write it. Load it into the model yourself, and pass trained_steps="
            ) from None
        with as_value_error():
            place = progress_in(json.loads(metadata["place"])) if "place" in metadata else Progress(unplaced(step))
            return cls(run, step, place.position, schedule=_schedule_in(metadata), order=place.order)

    @classmethod
    def load(cls, path: Path) -> "Weights":
        """Raises ValueError if the file is damaged, too."""
        weights = dataclasses.replace(cls.header_of(path), tensors=safetensors.torch.load_file(path))
        metadata = _metadata_of(path)
        given = metadata.pop("checksum", None)
        if (given or metadata["peermean_version"] != "1") and given != weights.checksum(metadata):
            raise ValueError("it is damaged, or has been changed since `peermean checkpoint` wrote it")
        return weights

    def checksum(self, metadata: dict[str, str]) -> str:
        kinds = {name: f"{each.dtype} {list(each.shape)}" for name, each in self.tensors.items()}
        return blake3.blake3(self.fingerprint() + json.dumps([kinds, metadata], sort_keys=True).encode()).hexdigest()

    def fingerprint(self) -> bytes:
        hasher = blake3.blake3()
        for _, tensor in sorted(self.tensors.items()):
            hasher.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return hasher.digest(16)

    def save(self, path: Path) -> None:
        metadata = {"format": "pt", "peermean_version": FORMAT_VERSION, "run": self.run, "step": str(self.step)}
        metadata["place"] = json.dumps(progress_entries(Progress(self.position, order=self.order)))
        metadata |= _entries_for(self.schedule)
        metadata["checksum"] = self.checksum(metadata)
        try:
            with files.replacing(path.resolve()) as draft:
                mode = draft.stat().st_mode  # as the umask has it, which safetensors ignores
                safetensors.torch.save_file(self.tensors, draft, metadata)
                with contextlib.suppress(PermissionError):  # some drives have no modes
                    draft.chmod(mode)
        except safetensors.SafetensorError as error:
            raise OSError(printable(error)) from error


def _entries_for(schedule: dict[str, Any]) -> dict[str, str]:
    """Its tensors go into the header, so that the file's own are those of the model's `state_dict`."""
    tensors: list[torch.Tensor] = []
    entries = {"schedule": trees.pack(schedule, tensors).hex()}
    if tensors:
        raw = safetensors.torch.save({str(place): each.contiguous().clone() for place, each in enumerate(tensors)})
        entries["schedule_tensors"] = base64.b64encode(zlib.compress(raw)).decode()
    return entries


def _schedule_in(metadata: dict[str, str]) -> dict[str, Any]:
    packed = metadata.get("schedule_tensors")
    named = safetensors.torch.load(zlib.decompress(base64.b64decode(packed))) if packed else {}
    tensors = [named[key] for key in sorted(named, key=int)]
    return dict(trees.unpack(bytes.fromhex(metadata["schedule"]), tensors)) if "schedule" in metadata else {}


def _metadata_of(path: Path) -> dict[str, str]:
    with safetensors.safe_open(path, "pt") as file:
        return dict(file.metadata() or {})


def unplaced(step: int) -> Position:
    """Return the position of weights whose origin is not known."""
    return Position(0.0, 0, b"", steps=max(0, step))
