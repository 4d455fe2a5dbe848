"""Makes a recipe of a folder, and leaves out what must not reach the volunteers."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from averaging.limits import MAX_RECIPE_BYTES, MAX_RECIPE_FILES
from averaging.recipes import archive
from averaging.recipes.archive import File
from peers.transport.identity import Identity

_PRIVATE_NAMES = re.compile(
    r"\.(git|hg|svn|ssh|aws|gnupg|netrc|pypirc|git-credentials|env(\..*|rc)?)|.*\.(key|invite|link)", re.IGNORECASE
)
_LITTER = re.compile(r"__pycache__|\.(\w+_cache|ipynb_checkpoints|DS_Store|peermean-\w+\.part)")
_KEEPERS_FILE = b"peermean keeper"
_BETWEEN_LETTERS = b" \t\r\n\0>|=\\\"'+#"  # of a key that is wrapped, quoted in a mail or in code, or saved as UTF-16
_KEY = re.compile(rb"pm[ko]1_[0-9a-f]{32}|pm[ij]1_[a-z2-7]{64}|-----begin[a-z]*privatekey-----")
_LONGEST_IDENTITY = 4096


class Packed(NamedTuple):
    content: bytes
    left_out: dict[str, str]  # with why


def pack_folder(folder: Path, script: str, secret: bytes) -> Packed:
    """`secret` is left out even without its prefix. Raises ValueError or OSError with the reason."""
    folder = folder.resolve()
    script = Path(os.path.relpath(folder / script, folder)).as_posix()
    files: dict[str, File] = {}
    left_out: dict[str, str] = {}
    room = MAX_RECIPE_BYTES
    for path in _files_in(folder, left_out):
        name = path.relative_to(folder).as_posix()
        with path.open("rb") as file:
            content = file.read(MAX_RECIPE_BYTES + 1)
        if reason := _why_private(content, secret):
            if name == script or name.endswith(".py"):
                raise ValueError(f"{name} cannot be published, because {reason}. A script needs none: take it out.")
            left_out[name] = reason
            continue
        files[name] = File(content, os.access(path, os.X_OK))
        room -= len(content)
        if room < 0 or len(files) > MAX_RECIPE_FILES:
            largest = max(files, key=lambda each: len(files[each].content))
            raise ValueError(
                f"A recipe may have {MAX_RECIPE_BYTES >> 20} MiB in {MAX_RECIPE_FILES:,} files, and {folder} has more. "
                f"The largest so far is {largest}. Have the script download its data."
            )
    _check_script(script, files, folder)
    return Packed(archive.pack(script, files), left_out)


def _files_in(folder: Path, left_out: dict[str, str]) -> Iterator[Path]:
    pending = [folder]
    while pending:
        for path in sorted(pending.pop().iterdir()):
            if _LITTER.fullmatch(path.name):
                continue
            if reason := _why_passed_over(path, folder):
                left_out[path.relative_to(folder).as_posix()] = reason
            elif path.is_dir():
                pending.append(path)
            else:
                yield path


def _why_passed_over(path: Path, folder: Path) -> str:
    target = Path(os.path.realpath(path))
    if not target.is_relative_to(folder):
        return "it is a symbolic link that leads out of the folder"
    if any(map(_PRIVATE_NAMES.fullmatch, [path.name, *target.relative_to(folder).parts])):
        return "such a name is for private things"
    if (path / "pyvenv.cfg").is_file():
        return "it is a virtual environment"
    if path.is_dir():
        is_repository = (path / "HEAD").is_file() and (path / "objects").is_dir()
        return "it is a link to a folder" if path.is_symlink() else "it is a Git repository" * is_repository
    return "" if path.is_file() else "it is not an ordinary file"


def _why_private(content: bytes, secret: bytes) -> str:
    if content.startswith(_KEEPERS_FILE):
        return "it is a keeper's copy"
    plain = content.translate(None, _BETWEEN_LETTERS).lower()
    if _KEY.search(plain) or secret.partition(b"_")[2] in plain:
        return "it holds a key, an invitation or a link"
    return "it is a node's identity" if len(content) < _LONGEST_IDENTITY and _is_identity(content) else ""


def _is_identity(content: bytes) -> bool:
    try:
        Identity(content)
    except Exception:  # protobuf and cryptography raise several unrelated types
        return False
    return True


def _check_script(script: str, files: dict[str, File], folder: Path) -> None:
    if script not in files:
        scripts = ", ".join([name for name in files if name.endswith(".py")][:8]) or "none"
        raise ValueError(
            f"There is no {script} in {folder}. Name the script with --script. Its scripts are: {scripts}."
        )
    try:
        compile(files[script].content, script, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise ValueError(f"{script} would crash at its start: {error}.") from None
