"""The codec that a user's `compression=` stands for."""

from collections.abc import Mapping
from typing import Any

from averaging.codecs import base
from averaging.codecs.base import Codec
from averaging.codecs.builtin import CODECS

_OTHER_NAMES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "": "none",
    "NoneType": "none",
    "NoCompression": "none",
    "Float16Compression": "fp16",
    "Quantization": "int8",
}


def codec_for(choice: object, role: str = "PARAMETER") -> Codec | None:
    """Accept a `Codec`, the name of one of ours, or one of hivemind's codec objects for tensors of this role."""
    if isinstance(choice, Codec):
        base.check(choice)
        return choice
    if isinstance(choice, str):
        name = _OTHER_NAMES.get(choice.strip().lower(), choice.strip().lower())
    else:
        name = _nearest_to(choice, role)
    if name != "none" and name not in CODECS:
        raise ValueError(
            f"compression must be None, an instance of Codec, or one of {', '.join(CODECS)}, not {choice!r}"
        )
    return CODECS.get(name)


def _nearest_to(codec: Any, role: str) -> str:
    # hivemind's adaptive codecs hold others. We take the one for large tensors, for this role, or for most tensors.
    for _ in range(4):
        if hasattr(codec, "role_compressions"):
            codec = next((each for key, each in codec.role_compressions.items() if key.name == role), None)
        elif listed := getattr(codec, "tensor_compressions", None):
            choices = list(listed.values() if isinstance(listed, Mapping) else listed)
            kinds_listed = list(map(type, choices))
            codec = max(choices, key=lambda each: kinds_listed.count(type(each)))
        codec = getattr(codec, "greater_equal", codec)
    kinds = (_OTHER_NAMES.get(kind.__name__) for kind in type(codec).__mro__)
    return next(filter(None, kinds), "")
