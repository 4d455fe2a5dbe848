"""What becomes of hivemind's `averager_opts`: each is honoured, refused, or tunes what this library does by itself."""

from collections.abc import Mapping
from typing import Any

_HONOURED = {
    "access_key": "access_key",
    "aggregator": "aggregator",
    "bandwidth": "bandwidth",
    "max_state_bytes": "max_state_bytes",
    "open": "is_open",
}
_TUNING = """
    accumulate_grads_on allow_state_sharing allreduce_timeout daemon declare_state_period delta_rule_averaging
    initial_group_bits initialize_optimizer min_group_size min_matchmaking_time min_vector_size next_chunk_timeout
    parameter_names part_size_bytes reducer_timeout request_timeout reuse_tensors sender_timeout shutdown_timeout
    state_compression status_loglevel sync_epoch_when_averaging target_group_size tensor_infos warn
"""


def session_options(given: Mapping[str, Any]) -> dict[str, Any]:
    if given.get("averaging_alpha", 1) != 1:
        raise ValueError("averager_opts: with an averaging_alpha other than 1, the peers would not hold one model.")
    if unknown := given.keys() - {*_HONOURED, *_TUNING.split(), "averaging_alpha"}:
        raise TypeError(f"averager_opts has {min(unknown)!r}, which Optimizer does not take there.")
    return {_HONOURED[key]: value for key, value in given.items() if key in _HONOURED}
