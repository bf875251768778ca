"""Which vLLM release an image holds, and what that release takes."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from stagewise.series import next_release, release_numbers

_FLAGS = Path(__file__).with_name("flags")
# The releases whose flags are listed, oldest first.
LISTED = sorted((file.stem for file in _FLAGS.glob("*.txt")), key=release_numbers)


def split_image(image: str) -> tuple[str, str]:
    """An image's repository and tag, without a registry that it need not name."""
    match = re.fullmatch(r"(?:docker\.io/)?(.*?)(?::([^:/@]*))?(@.*)?", image.strip())
    return (match[1], match[2] or "latest") if match else (image, "")


@dataclass(frozen=True)
class Release:
    """What is known of a container's vLLM.

    Attributes:
        version: None if neither the user nor the image's tag says.
        is_stock: Whether it is an official image, which nothing patches.
    """

    version: str | None
    is_stock: bool

    @classmethod
    def of(cls, image: str, given: str | None, patches: bool) -> "Release":
        """The release of an image, unless the user has given one."""
        repository, tag = split_image(image)
        match = re.search(r"(?:^|vllm[-_])v?(0\.\d+\.\d+)", tag) or re.search(
            r"(?<!nixl)(?<!lmcache)(?<!aibrix)(?<!dynamo)[-_]v(0\.\d+\.\d+)", tag
        )
        # These projects' images are tagged with their own versions.
        has_own_tags = re.search("vllm|stagewise", repository) and not re.search(
            "lmcache/|ai-dynamo/", image
        )
        tagged = match[1] if match and has_own_tags else None
        official = f"/{repository}".endswith("/vllm/vllm-openai")
        return cls(given or tagged, official and not patches)

    @property
    def like(self) -> str:
        """The listed release to judge it by: the next one, or the newest."""
        return next_release(self.version or "", LISTED) or LISTED[-1]

    @property
    def is_exact(self) -> bool:
        """Whether what holds for `like` certainly holds for it."""
        return self.version == self.like

    @property
    def is_old(self) -> bool:
        """Whether it is of the 0.10 line or earlier."""
        return self.like == "0.10.2"

    @property
    def flags(self) -> dict[str, str]:
        """The long name of each spelling that `vllm serve` takes."""
        return _flags(self.like)


@functools.cache
def _flags(version: str) -> dict[str, str]:
    rows = map(str.split, (_FLAGS / f"{version}.txt").read_text().splitlines())
    return {n: n if n.startswith("--") else row[0] for row in rows for n in row}
