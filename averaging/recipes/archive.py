"""A recipe's files as one string of bytes, whose hash the organiser signs."""

import hashlib
import unicodedata
from pathlib import PurePosixPath
from typing import Annotated

import msgspec

from averaging.limits import MAX_RECIPE_BYTES, MAX_RECIPE_FILES, MAX_RECIPE_PATH
from peers.text import printable

FORMAT_VERSION = 1
REQUIREMENTS = "requirements.txt"

_Path = Annotated[str, msgspec.Meta(max_length=MAX_RECIPE_PATH)]


class File(msgspec.Struct, frozen=True, array_like=True):
    content: bytes
    is_executable: bool = False


class _Version(msgspec.Struct):
    version: int


class Recipe(_Version):
    script: _Path
    files: Annotated[dict[_Path, File], msgspec.Meta(max_length=MAX_RECIPE_FILES)]


def digest_of(packed: bytes) -> bytes:
    return hashlib.sha256(packed).digest()


def pack(script: str, files: dict[str, File]) -> bytes:
    """The same files give the same bytes. Raises ValueError for what `unpack` would refuse."""
    unpack(packed := msgspec.msgpack.encode(Recipe(FORMAT_VERSION, script, dict(sorted(files.items())))))
    return packed


def unpack(packed: bytes) -> Recipe:
    """Raises ValueError unless it is a recipe whose files all lie inside its folder."""
    if len(packed) > MAX_RECIPE_BYTES:
        raise ValueError(f"The recipe has {len(packed):,} bytes, and the limit is {MAX_RECIPE_BYTES >> 20} MiB.")
    try:
        if (version := msgspec.msgpack.decode(packed, type=_Version).version) != FORMAT_VERSION:
            raise ValueError(f"The recipe has format version {version}. Upgrade peermean to run it.")
        recipe = msgspec.msgpack.decode(packed, type=Recipe)
    except msgspec.DecodeError as error:
        raise ValueError(f"The recipe is malformed: {printable(error)}.") from None
    folders = {str(parent) for name in recipe.files for parent in PurePosixPath(name).parents}
    for name in recipe.files:
        has_odd_letters = any(each == "\\" or unicodedata.category(each) == "Cc" for each in name)
        if has_odd_letters or name in folders or {"", ".", ".."} & set(name.split("/")):
            raise ValueError(f"A recipe cannot hold a file with the name {printable(name)}.")
    if recipe.script not in recipe.files:
        raise ValueError(f"The recipe lacks its script, {printable(recipe.script)}.")
    return recipe
