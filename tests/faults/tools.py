"""Steps that check themselves."""

import torch

from tests.helpers import PATIENCE, driver_of, random

PHASES = ["announce", "plan", "contribute", "reduce", "ready", "commit"]
PATTERN = random(600_000, seed=0)


def start_checked_step(averager, value, **options):
    """Every member sends a multiple of one pattern and gathers its factor, so the result shows the true mean."""
    with averager.get_tensors() as (tensor,):
        torch.mul(PATTERN, value, out=tensor)
    return averager.step(gather=value, wait=False, **{"timeout": PATIENCE, **options})


def finish_checked_step(averager, future):
    result = future.result()
    with averager.get_tensors() as (tensor,):
        torch.testing.assert_close(tensor, PATTERN * (sum(result.values()) / len(result)))
    return result


def checked_round(averagers, first_value=1):
    futures = [start_checked_step(each, first_value + 2**rank) for rank, each in enumerate(averagers)]
    return [finish_checked_step(each, future) for each, future in zip(averagers, futures, strict=True)]


def always_lead(averager):
    rng = driver_of(averager).participant._rng
    draw = rng.randbytes
    rng.randbytes = lambda count: bytes(4) + draw(count - 4)
