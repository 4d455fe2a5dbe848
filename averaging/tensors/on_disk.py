"""Tensors in a file with no name, which the system keeps in memory only as far as it has room."""

import shutil
import tempfile
from pathlib import Path

import platformdirs
import torch

LEAST_BYTES = 1 << 20


def folder() -> Path:
    """Not the temporary folder, which is often memory itself."""
    return platformdirs.user_cache_path("peermean", ensure_exists=True)


def free_bytes() -> int:
    return shutil.disk_usage(folder()).free


def zeros(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Raises OSError if the disk is full."""
    with tempfile.NamedTemporaryFile(dir=folder()) as file:
        # With holes in the file, a full disk would kill the process at some later write.
        for left in range(count * dtype.itemsize, 0, -(1 << 20)):
            file.write(bytes(min(left, 1 << 20)))
        file.flush()
        return torch.from_file(file.name, shared=True, size=count, dtype=dtype, device="cpu")


@torch.inference_mode(False)
def zeros_if_large(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Each file takes one of the process's mappings, so a small tensor stays in memory."""
    return (
        zeros(count, dtype) if count * dtype.itemsize >= LEAST_BYTES else torch.zeros(count, dtype=dtype, device="cpu")
    )
