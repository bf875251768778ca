"""Downloads vLLM's source from the package index."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import httpx
import unearth
from packaging.version import InvalidVersion, Version

from stagewise.errors import StagewiseError

_INDEX_VARIABLES = ("PIP_INDEX_URL", "UV_DEFAULT_INDEX")


@dataclass(frozen=True)
class Sdist:
    """A downloaded sdist, and its line for `upstream.sha256`."""

    file: Path
    pin: str


def download(version: str, folder: Path) -> Sdist:
    """The sdist of a release, or of the newest for `latest`."""
    try:
        wanted = "vllm" if version == "latest" else f"vllm=={Version(version)}"
    except InvalidVersion:
        raise StagewiseError(
            "bad-version",
            f"{version!r} is not a release. Write it as 0.36.0, or latest.",
        ) from None
    finder = unearth.PackageFinder(
        index_urls=[url for name in _INDEX_VARIABLES if (url := os.environ.get(name))],
        no_binary=[":all:"],
        ignore_compatibility=True,
    )
    try:
        package = finder.find_best_match(wanted).best
        if package is None:
            raise _unavailable(
                version, "the package index lists none, or is out of reach"
            )
        with finder.session.get_stream(package.link.normalized) as reply:
            reply.raise_for_status()
            content = b"".join(reply.iter_bytes())
    except (httpx.HTTPError, unearth.UnpackError) as error:
        raise _unavailable(version, type(error).__name__) from None
    file = folder / f"vllm-{Version(str(package.version))}.tar.gz"
    file.write_bytes(content)
    return Sdist(file, f"{hashlib.sha256(content).hexdigest()}  {file.name}")


def _unavailable(version: str, cause: str) -> StagewiseError:
    return StagewiseError(
        "no-source",
        f"cannot download the source of vLLM {version}: {cause}. Check the version, "
        "or pass the sdists with --source and --onto-source.",
    )
