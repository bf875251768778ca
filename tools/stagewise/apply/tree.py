"""Finds a vLLM tree and answers questions about it, without importing vLLM."""

import base64
import csv
import hashlib
import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from stagewise.errors import StagewiseError
from stagewise.paths import is_runtime_path

STATE_FOLDER = "vllm/.stagewise"


@dataclass(frozen=True)
class Tree:
    """A `vllm` package folder, and whatever lies beside it."""

    package: Path

    @classmethod
    def locate(cls, path: str | None) -> "Tree":
        """The tree at `path`, or this interpreter's own."""
        if path is None:
            spec = importlib.util.find_spec("vllm")
            places = list(spec.submodule_search_locations or ()) if spec else []
            cause = f"{sys.executable} has no vLLM"
            cure = "Run this with the Python that runs vLLM, or pass the path to vLLM"
        else:
            given = Path(os.path.expanduser(path))
            places = [str(given / "vllm")]
            if "vllm" in (given.name, given.resolve().name):
                places.append(str(given))
            cause = f"no vLLM at {path!r}" if given.exists() else f"no folder {path!r}"
            cure = (
                "Pass a vLLM checkout, an unpacked sdist, a site-packages folder "
                "or the vllm folder itself"
            )
        for place in map(Path, places):
            # After `pip uninstall` only our own files are left, to be reverted.
            if (place / "__init__.py").is_file() or (place / ".stagewise").is_dir():
                return cls(place.resolve())
        raise StagewiseError("no-vllm", f"{cause}. {cure}.")

    @property
    def root(self) -> Path:
        """The checkout or site-packages folder."""
        return self.package.parent

    @property
    def state(self) -> Path:
        """The folder in which stagewise keeps its record."""
        return self.file(STATE_FOLDER)

    def takes(self, path: str) -> bool:
        """Whether hunks for `path` belong here. A wheel has no tests or docs."""
        if is_runtime_path(path):
            return True
        # In site-packages, a `tests` folder is some other package's.
        is_source = (self.root / "setup.py").is_file() and not self._dist_infos
        return is_source and (self.root / path.partition("/")[0]).exists()

    def file(self, path: str) -> Path:
        """Where a patched path lies. Refuses a folder that links out of the tree."""
        inside = is_runtime_path(path)
        base = self.package if inside else self.root
        file = base / (path.removeprefix("vllm/") if inside else path)
        folder = file if path == STATE_FOLDER else file.parent
        if not folder.resolve().is_relative_to(base):
            raise StagewiseError(
                "unsafe-path",
                f"{folder} leads out of {base} through a symbolic link. "
                "Replace the link with a copy of the folder.",
            )
        return file

    def read(self, path: str) -> bytes | None:
        """A file's content, or None if there is no such file."""
        try:
            return self.file(path).read_bytes()
        except FileNotFoundError:
            return None

    def is_as_installed(self, path: str, content: bytes) -> bool:
        """Whether pip's or uv's list of installed files vouches for this content."""
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest())
        return (path, "sha256=" + digest.decode().rstrip("=")) in self._installed

    @cached_property
    def version(self) -> str | None:
        """The tree's vLLM version, such as `0.36.0+cu129`, if it states one."""
        sources = [
            (self.package / "_version.py", r"^__version__\s*=.*?['\"]([^'\"]+)"),
            *((info / "METADATA", r"^Version:\s*(\S+)") for info in self._dist_infos),
            (self.root / "PKG-INFO", r"^Version:\s*(\S+)"),
        ]
        for file, pattern in sources:
            if match := re.search(pattern, _text(file), re.MULTILINE):
                return match[1]
        return self._checked_out_tag()

    def _checked_out_tag(self) -> str | None:
        """The release tag of a checkout that has never been built."""
        git = self.root / ".git"
        refs = _text(git / "packed-refs") + "".join(
            f"{_text(tag).strip()} refs/tags/{tag.name}\n"
            for tag in git.glob("refs/tags/v*")
        )
        head = _text(git / "HEAD").strip()
        # A `^` line gives the commit behind the annotated tag above it.
        tags = re.findall(r"(?m)^(\w+) refs/tags/v([\d.]+)$(?:\n\^(\w+))?", refs)
        return next((v for tag, v, commit in tags if head == (commit or tag)), None)

    @cached_property
    def _dist_infos(self) -> list[Path]:
        return sorted(self.root.glob("vllm-*.dist-info"))

    @cached_property
    def _installed(self) -> set[tuple[str, ...]]:
        return {
            tuple(row[:2])
            for info in self._dist_infos
            for row in csv.reader(_text(info / "RECORD").splitlines())
        }


def _text(file: Path) -> str:
    return file.read_text("utf-8-sig", "replace") if file.is_file() else ""
