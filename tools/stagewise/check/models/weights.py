"""How large each part of a checkpoint is, by the headers of its safetensors files."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stagewise.check.models.model_config import is_path, on_the_hub
from stagewise.check.readers.documents import json_object, read_text
from stagewise.errors import StagewiseError

# The limit of the format itself.
_MAX_HEADER_BYTES = 100_000_000
_IN_A_STACK = re.compile(r"(.*?)\.(\d{1,5})\.")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embeddings?|embed|wte)\.weight")
_HEAD = re.compile(r"(^|\.)(lm_)?head\.")


@dataclass(frozen=True)
class Weights:
    """In bytes.

    Attributes:
        layers: Each of the model's layers.
        embedding: What the first stage holds besides.
        head: What the last one holds. It is 0 if the embedding serves as the head.
        other: The rest, such as a vision tower, which any stage may hold.
        draft_layers: Each of the layers for multi-token prediction (MTP).
    """

    layers: list[int]
    embedding: int
    head: int
    other: int
    draft_layers: list[int]


def read_weights(name: str, count: int) -> Weights:
    """Of a model with so many layers, in a folder or on the hub."""
    stacks: dict[str, Counter[int]] = defaultdict(Counter)
    loose: Counter[str] = Counter()
    for tensor, size in _local(Path(name)) if is_path(name) else _remote(name):
        if match := _IN_A_STACK.match(tensor):
            stacks[match[1]][int(match[2])] += size
        elif "mtp" not in tensor:
            kind = "head" if _HEAD.search(tensor) else "other"
            loose["embedding" if _EMBEDDING.search(tensor) else kind] += size
    # The language model's layers are the largest numbered stack.
    main = stacks.pop(
        max(stacks, key=lambda s: stacks[s].total(), default=""), Counter()
    )
    if missing := [layer for layer in range(count) if layer not in main]:
        raise _fault(
            name, f"its safetensors files have no tensor of layer {missing[0]}"
        )
    drafts = [size for layer, size in main.items() if layer >= count]
    drafts += (n for stack in stacks if "mtp" in stack for n in stacks[stack].values())
    others = sum(sizes.total() for stack, sizes in stacks.items() if "mtp" not in stack)
    return Weights(
        [main[layer] for layer in range(count)],
        loose["embedding"],
        loose["head"],
        loose["other"] + others,
        drafts,
    )


def _remote(name: str) -> Iterator[tuple[str, int]]:
    import huggingface_hub

    with on_the_hub(name):
        files = huggingface_hub.get_safetensors_metadata(name).files_metadata
    for file in files.values():
        for tensor, info in file.tensors.items():
            yield tensor, info.data_offsets[1] - info.data_offsets[0]


def _local(path: Path) -> Iterator[tuple[str, int]]:
    folder = path if path.is_dir() else path.parent
    files = {*folder.glob("*.safetensors")}
    # A folder may hold a second copy of the weights, which the index leaves out.
    if (index := folder / "model.safetensors.index.json").exists():
        listed = (json_object(read_text(str(index))) or {}).get("weight_map")
        if isinstance(listed, dict):
            files = {folder / str(each) for each in listed.values()}
    if not files:
        raise _fault(str(path), f"{folder} has no safetensors file")
    for file in sorted(files):
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            text = stream.read(length) if length <= _MAX_HEADER_BYTES else b""
        try:
            header = dict(json.loads(text))
            header.pop("__metadata__", None)
            for tensor, info in header.items():
                start, end = map(int, info["data_offsets"])
                yield tensor, end - start
        except (LookupError, RecursionError, TypeError, ValueError):
            raise _fault(str(path), f"{file} has no safetensors header") from None


def _fault(name: str, cause: str) -> StagewiseError:
    return StagewiseError(
        "bad-model",
        f"cannot weigh the model {name}: {cause}. Give --model its whole folder or its "
        "name on the hub, or leave out --gpu-memory.",
    )
