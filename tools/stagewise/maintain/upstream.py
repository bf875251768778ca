"""Writes patches as upstream takes them: mails for `git am`, and their descriptions."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from stagewise.errors import StagewiseError
from stagewise.paths import is_runtime_path
from stagewise.series import Patch, Series, diff

# Upstream asks for an RFC before a change of more lines than this.
RFC_LINES = 500
_CLOSING = """\
In the stagewise project, `{test}` fails on vLLM {version}, and passes with its series \
of patches.

**This change alone was not run on a GPU or an RDMA card.** Its tests ran on a CPU, \
over TCP, with any call to CUDA faked. No model evaluation was run.

**AI assistance:** a model, Claude, wrote this change, its tests and this text.

<!-- Before you submit: read every line, run the tests and paste pytest's summary \
above, say why no open pull request covers this, and sign off with \
`git commit --amend --reset-author --signoff`. -->
"""
_OUTPUT = re.compile(r"\d{4}-[a-z0-9-]+\.(patch|md)")


def select(series: Series, names: Sequence[str]) -> list[Patch]:
    """The named patches and all that they require. By default, all for upstream."""
    names = names or [
        patch.name
        for patch in series.patches
        if "not for upstream" not in patch.message.fields["Remove-When"]
    ]
    return list(series.only(names).patches)


def added_lines(patch: Patch) -> int:
    """How many lines it adds to `vllm/`."""
    return sum(c.counts[0] for c in patch.diffs if is_runtime_path(c.path))


def write(
    series: Series,
    patches: Sequence[Patch],
    folder: Path,
    notes: Mapping[str, str] | None = None,
) -> list[Path]:
    """Write each patch and its pull request's text. Returns those files.

    `notes` are further texts to write, by the names of their files.
    """
    files = {}
    for number, patch in enumerate(patches, 1):
        stem = folder / f"{number:04}-{patch.name}"
        files[stem.with_suffix(".patch")] = _mail(series, patch)
        files[stem.with_suffix(".md")] = _description(series, patch).encode()
    written = list(files)
    files |= {folder / name: text.encode() for name, text in (notes or {}).items()}
    folder.mkdir(parents=True, exist_ok=True)
    for file in folder.iterdir():
        # It may have been edited, and `git am *.patch` would pick it up.
        is_ours = file in files or _OUTPUT.fullmatch(file.name)
        if is_ours and file.read_bytes() != files.get(file):
            raise StagewiseError(
                "not-empty", f"{file} is from another export. Name an empty folder."
            )
    for file, content in files.items():
        file.write_bytes(content)
    return written


def _mail(series: Series, patch: Patch) -> bytes:
    trailers = [f"Link: {url}" for url in patch.message.items("Bug")]
    lines = [
        f"From {'0' * 40} Mon Sep 17 00:00:00 2001",
        "From: stagewise <stagewise@localhost>",
        # No [PATCH], since `git am -k` keeps all the tags or none.
        f"Subject: {patch.message.subject}",
        "Content-Type: text/plain; charset=UTF-8",
        "",
        patch.message.body,
        "",
        *trailers,
        "Assisted-by: Claude",
        "---",
        "",
    ]
    changes = (_for_release(series, patch, change).render() for change in patch.diffs)
    return "\n".join(lines).encode() + b"".join(changes)


def _for_release(series: Series, patch: Patch, change: diff.FileDiff) -> diff.FileDiff:
    """The overlay has the 88 columns of today's vLLM, and 0.10.2 allows 80."""
    if series.version != "0.10.2" or change.path not in patch.message.items("Overlay"):
        return change
    first, second, rest = (change.apply(None).content or b"").split(b"\n", 2)
    content = b"\n".join([first, second, b"# ruff: noqa: E501", rest])
    return diff.FileDiff.between(change.path, None, content)


def _description(series: Series, patch: Patch) -> str:
    message = patch.message
    tests = [
        c.path for c in patch.diffs if re.search(r"^tests/.*/test_\w+\.py$", c.path)
    ]
    counts = {c.path: c.counts for c in patch.diffs}
    added = added_lines(patch)
    lines = [f"# {message.subject}", "", "## Motivation", "", message.body, ""]
    lines += (f"Reported in {url}.\n" for url in message.items("Bug"))
    related = (u for u in message.items("Upstream") if u not in message.items("Bug"))
    lines += (f"See also {url}.\n" for url in related)
    lines += "## Modifications", ""
    lines += (f"- `{path}`: +{plus} -{minus}" for path, (plus, minus) in counts.items())
    if required := message.items("Requires"):
        subjects = (p.message.subject for p in series.patches if p.name in required)
        lines += "", "It builds on:", "", *(f"- {subject}" for subject in subjects)
    if added > RFC_LINES:
        lines += "", f"It adds {added} lines to `vllm/`, so it needs an RFC first."
    lines += "", "## Result", ""
    if tests:
        lines += "```sh", f"pytest {' '.join(tests)}", "```", ""
    lines.append(_CLOSING.format(test=message.fields["Test"], version=series.version))
    return "\n".join(lines)
