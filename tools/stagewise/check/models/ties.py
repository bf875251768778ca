"""Which of a model's layers must lie on one pipeline stage."""

from typing import NamedTuple

from stagewise.check.models.model_config import Config


class Tie(NamedTuple):
    """The layers from `first` to `last` need one stage, because they do `what`."""

    first: int
    last: int
    what: str

    def is_cut_by(self, layers: int) -> bool:
        """Whether a stage that ends after so many layers would part them."""
        return self.first < layers <= self.last


def ties_of(config: Config, count: int) -> list[Tie]:
    """For a model of `count` layers."""
    found = [*_shared_kv(config, count), *_relayed(config, count)]
    if levels := len(config.part("vision_config").listed("deepstack_visual_indexes")):
        found.append(Tie(0, min(levels, count) - 1, "receive an image's features"))
    return found


def _shared_kv(config: Config, count: int) -> list[Tie]:
    if not config.get("num_kv_shared_layers"):
        return []
    own = max(count - config.number("num_kv_shared_layers"), 0)
    kinds = [*map(str, config.listed("layer_types"))]
    # Each reuses the KV of the last layer of its own kind that has any.
    last = {kind: i for i, kind in enumerate(kinds[:own])}
    first = min((last[kind] for kind in kinds[own:] if kind in last), default=own)
    return [Tie(first, count - 1, "share KV")]


def _relayed(config: Config, count: int) -> list[Tie]:
    """DeepSeek V4.1 can relay these between stages, but not with a connector."""

    def layers(key: str) -> list[int]:
        return sorted(n for n in config.listed(key) if type(n) is int and n < count)

    sources = layers("kv_source_layer_ids")
    ratios = config.listed("compress_ratios")[:count]
    found = [
        Tie(source, max(readers), "share KV")
        for source, end in zip(sources, [*sources[1:], count])
        if (readers := [i for i, n in enumerate(ratios) if n and source <= i < end])
    ]
    first, indexers = config.get("candidate_source_layer_id"), "index_source_layer_ids"
    if config.get("candidate_topk_blocks") and first in layers(indexers):
        found.append(Tie(first, layers(indexers)[-1], "share an indexer's choices"))
    return found
