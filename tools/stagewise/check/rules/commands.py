"""Faults in one engine's command and variables."""

import difflib
import re
from collections.abc import Iterator

from stagewise.check.findings import Finding, finding
from stagewise.check.readers.documents import json_fault, json_object, whole_number
from stagewise.check.readers.engines import Engine, Flag
from stagewise.check.release import split_image

_REMOVED = {"--swap-space": "Remove it: nothing is swapped to the CPU any more."}
_OFFLOADERS = ("OffloadingConnector", "SimpleCPUOffload", "LMCacheMP")
_BUILD = "Build the stagewise image, and use it on every pod."


def check_flags(engine: Engine) -> Iterator[Finding]:
    """Flags that the release rejects, or takes for others."""
    release = engine.container.release
    vllm = f"vLLM {release.like}"
    if not release.is_exact:
        vllm += ", by which this image is judged (see --vllm),"
    for flag in engine.flags:
        name = flag.typed
        if name in release.flags or (engine.is_dynamo and name not in _REMOVED):
            continue
        if len(flag.matches) != 1:
            cause = f"{vllm} rejects {name}."
            yield finding(
                flag.word, release.is_exact, "rejected-flag", cause, _cure(engine, flag)
            )
        elif name[1:] in release.flags:
            meant = release.flags[name[1:]]
            cause = f"{vllm} reads {name} as {flag.matches[0]}, not as {meant}."
            # On other releases it is rejected, so it is a fault on all.
            yield finding(flag.word, True, "misread-flag", cause, _cure(engine, flag))


def _cure(engine: Engine, flag: Flag) -> str:
    known = engine.container.release.flags
    if flag.typed in _REMOVED:
        return _REMOVED[flag.typed]
    if flag.typed[1:] in known:
        return f"Write {flag.typed[1:]} or {known[flag.typed[1:]]}."
    similar = flag.matches[:3] or difflib.get_close_matches(
        flag.typed[:80], known, 1, 0.8
    )
    return f"Write {' or '.join(similar)}." if similar else "Remove it."


def check_quoting(engine: Engine) -> Iterator[Finding]:
    """Flags that do not reach vLLM as they were meant."""
    for word in engine.args:
        if word.text.startswith(" -"):
            yield finding(
                word,
                True,
                "split-command",
                f"A backslash joins a space to {word.text.strip()}, so vLLM fails.",
                "Start the script with | instead of >, or drop the backslashes.",
            )
        if re.search(r"\xa0-|^-[^=]*\xa0", word.text):
            cause = f"A no-break space joins {word.text[:60]!r} into one argument."
            yield finding(
                word, True, "split-command", cause, "Replace it with a space."
            )
    for command in engine.container.commands:
        if re.match("--?[a-z]", command.words[0].text):
            yield finding(
                command.words[0],
                True,
                "split-command",
                f"The shell runs {command.names[0]} as a command of its own.",
                "End the line above with a backslash.",
            )
    for flag in engine.flags:
        is_json = flag.matches == ["--kv-transfer-config"] and not flag.key
        value = flag.value
        if is_json and value and value.known and json_object(value.text) is None:
            cause = (
                f"{flag.typed} gets {value.text[:60]!r}, which is no JSON object: "
                f"{json_fault(value.text)}."
            )
            cure = "Correct it there."
            if '"' not in value.text:
                cure = "In a script, put the JSON in single quotes."
            yield finding(flag.word, True, "bad-json", cause, cure)


def check_partition(engine: Engine, layers: int | None) -> Iterator[Finding]:
    """`VLLM_PP_LAYER_PARTITION` against the PP size and, if given, the model."""
    word = engine.command.env.get("VLLM_PP_LAYER_PARTITION")
    if not (word and word.known):
        return
    counts = [whole_number(part) for part in word.text.split(",")]
    total = sum(filter(None, counts))
    if None in counts:
        fault = "is not a list of numbers"
    elif engine.pp not in (None, len(counts)):
        fault = f"lists {len(counts)} stages, but the PP size is {engine.pp}"
    elif layers not in (None, total):
        fault = f"adds up to {total} layers, but the model has {layers}"
    else:
        return
    cause = f"VLLM_PP_LAYER_PARTITION={word.text} {fault}."
    cure = (
        "Give one count for each stage, adding up to the model's layers; or remove it."
    )
    yield finding(word, True, "partition", cause, cure)


def check_offloading(engine: Engine) -> Iterator[Finding]:
    """`--kv-offloading-size` beside the connector whose place it would take."""
    size = engine.value("--kv-offloading-size")
    name = str(engine.connectors[0][1]["kv_connector"]) if engine.connectors else ""
    if size and name and not name.startswith(_OFFLOADERS):
        yield finding(
            size,
            True,
            "replaced-connector",
            f"--kv-offloading-size would replace {name}.",
            "Drop it, and list both connectors in a MultiConnector.",
        )


def check_dynamo(engine: Engine) -> Iterator[Finding]:
    """Dynamo knows NIXL's connector by one name only."""
    nixl = engine.connector("NixlP")
    if engine.is_dynamo and nixl:
        cause = f"Dynamo rejects every prefill with {nixl[1]['kv_connector']}."
        cure = "Use NixlConnector, which pulls, on both sides."
        yield finding(nixl[0], True, "dynamo-connector", cause, cure)


def check_image(engine: Engine) -> Iterator[Finding]:
    """What the command needs and the image lacks."""
    container, release = engine.container, engine.container.release
    store = engine.connector("AIBrix")
    if store and not store[1].get("kv_connector_module_path"):
        cure = "Use the `store` target of the stagewise image for 0.36.0, on every pod."
        ours = "stagewise" in split_image(container.image.text)[0]
        if release.is_stock or (ours and release.is_old):
            cause = f"{container.image.text} has no {store[1]['kv_connector']}."
            yield finding(container.image, True, "no-connector", cause, cure)
    nixl = engine.connector("Nixl")
    image = container.image.text
    is_foreign = image and not (container.is_ours or "$" in image)
    is_staged = is_foreign and not container.may_be_changed and (engine.pp or 1) > 1
    if (
        nixl
        and is_staged
        and (release.is_old or nixl[1].get("kv_role") != "kv_producer")
    ):
        does = "crashes" if release.is_old else "refuses to start"
        cause = f"Stock vLLM {release.like} {does} with NIXL and PP in this role."
        if not release.is_stock:
            cause += " This image's name does not say that it has the patches."
        certain = release.is_stock and (release.is_old or release.is_exact)
        yield finding(nixl[0], certain, "needs-patches", cause, _BUILD)
    if (
        nixl
        and release.is_stock
        and release.is_old
        and not any("nixl" in name for name in container.packages)
    ):
        cause = f"The official image of vLLM {release.like} has no NIXL."
        yield finding(container.image, release.is_exact, "no-nixl", cause, _BUILD)
    v1 = engine.command.env.get("VLLM_USE_V1")
    if v1 and v1.text == "0" and not release.is_old:
        cause = f"vLLM {release.like} has no V0 engine, and ignores VLLM_USE_V1."
        yield finding(v1, False, "ignored-variable", cause, "Remove it.")
