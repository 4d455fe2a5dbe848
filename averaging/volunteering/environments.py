"""A virtual environment for a recipe's requirements. It also sees our own packages, so torch is not fetched again."""

import hashlib
import importlib.util
import re
import shutil
import site
import sys
import sysconfig
import venv
from pathlib import Path

import msgspec

from averaging.recipes.archive import REQUIREMENTS, Recipe


class Environment:
    """Its methods raise OSError."""

    def __init__(self, root: Path, recipe: Recipe) -> None:
        self.folder = root / _name_for(recipe)
        self.python = self.folder / "bin" / "python"
        self._has_requirements = REQUIREMENTS in recipe.files
        self._mark = self.folder / "installed"

    @property
    def is_ready(self) -> bool:
        return self._mark.exists() and self.python.exists()

    def create(self) -> list[str] | None:
        """Return the command that installs the requirements, in the recipe's folder, if it has any."""
        lacks_pip = self._has_requirements and importlib.util.find_spec("pip") is None
        venv.create(self.folder, clear=True, symlinks=True, with_pip=lacks_pip)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(self.folder)}))
        ours = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
        (packages / "peermean.pth").write_text("".join(f"import site; site.addsitedir({each!a})\n" for each in ours))
        pip = [str(self.python), "-m", "pip", "install", "--disable-pip-version-check", "--no-input"]
        return [*pip, "-r", REQUIREMENTS] if self._has_requirements else None

    def mark_ready(self) -> None:
        """The one before it stays, in case this recipe is backed out."""
        self._mark.touch()
        others = sorted(set(self.folder.parent.iterdir()) - {self.folder}, key=lambda each: each.stat().st_mtime)
        spared = [each for each in others if (each / self._mark.name).exists()][-1:]
        for each in set(others).difference(spared):
            shutil.rmtree(each, ignore_errors=True)


def _name_for(recipe: Recipe) -> str:
    """A fix to the script keeps the environment, unless the requirements point at the recipe's own files."""
    text = recipe.files[REQUIREMENTS].content if REQUIREMENTS in recipe.files else b""
    plain = re.sub(rb"\S*(https?|ssh)://\S*|#.*", b"", text.replace(b"\0", b""))
    is_local = re.search(rb"(?m)^\s*(-[rcef]|--(req|con|edit|find)|\.)|/|\.(whl|zip|gz)\b", plain)
    basis = [sys.prefix, sys.version, recipe.files if is_local else text]
    return hashlib.sha256(msgspec.msgpack.encode(basis)).hexdigest()[:16]
