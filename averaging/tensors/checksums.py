"""A quick check that two peers hold the same bits. It finds accidents, such as drift, and stops no attacker."""

from collections.abc import Iterable

import blake3
import torch

from averaging.tensors import devices
from averaging.tensors.buffers import bytes_to_read

ROW = 512  # words of 8 bytes that are summed


@torch.no_grad()
def checksums(tensors: Iterable[torch.Tensor]) -> list[bytes]:
    """Whole numbers add up alike on every device and in any order, so only their sums leave the device."""
    return [
        blake3.blake3(bytes_to_read(sums)).digest(16) for sums in devices.moved(map(_row_sums, tensors), devices.HOST)
    ]


def _row_sums(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.nbytes <= 8 * ROW:
        return tensor
    raw = tensor.detach().contiguous().view(-1).view(torch.uint8)
    whole = len(raw) - len(raw) % (8 * ROW)
    rows = raw[:whole] if raw.storage_offset() % 8 == 0 else raw[:whole].clone()
    rest = torch.cat([raw[whole:], raw.new_zeros(8 - len(raw) % 8)])
    return torch.cat([rows.view(torch.int64).view(-1, ROW).sum(1), rest.view(torch.int64).sum(0, keepdim=True)])
