"""Finds and reads the part of a `config.json` that describes the language model."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagewise.check.readers.documents import json_fault, json_object, read_text
from stagewise.errors import StagewiseError

# What transformers assumes, and these models' files therefore leave out.
_DEFAULTS = {
    "gemma3_text": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
}


@dataclass(frozen=True)
class Config:
    """The fields of the model that the user called `name`."""

    name: str
    fields: dict[str, Any]

    @property
    def model_type(self) -> str:
        return str(self.fields.get("model_type") or "")

    def get(self, key: str) -> Any:
        return self.fields.get(key)

    def number(self, *keys: str, default: int | None = None) -> int:
        """The first of these fields that is set. It must be positive."""
        value = next((self.fields[key] for key in keys if self.get(key)), default)
        if type(value) is not int or value < 1:
            found = "missing" if not value else repr(value)[:40]
            raise self.fault(
                f"its {keys[0]} is {found}, and must be a positive integer"
            )
        return value

    def part(self, key: str) -> "Config":
        """The object in a field, or an empty one."""
        value = self.get(key)
        return Config(self.name, value if isinstance(value, dict) else {})

    def over(self, other: "Config") -> "Config":
        """These fields, and where they are silent the other's."""
        return Config(self.name, other.fields | self.fields)

    def listed(self, *keys: str) -> list[Any]:
        """The first of these fields that is a list, or an empty list."""
        values = map(self.get, keys)
        return next((each for each in values if each and isinstance(each, list)), [])

    def of_layer(self, index: int, *keys: str) -> Any:
        """A layer's entry in the first of these lists."""
        if index >= len(entries := self.listed(*keys)):
            raise self.fault(f"its config.json gives no {keys[0]} for layer {index}")
        return entries[index]

    def fault(self, cause: str) -> StagewiseError:
        return StagewiseError(
            "bad-model",
            f"cannot use the model {self.name}: {cause}. Pass its config.json.",
        )


def read_config(name: str) -> Config:
    """From a folder or a `config.json`, or by a name on the hub."""
    text = read_text(str(_locate(name)))
    if (fields := json_object(text)) is None:
        cause = f"its config.json is not a JSON object: {json_fault(text)}"
        raise Config(name, {}).fault(cause)
    return language_model(name, fields)


def language_model(name: str, fields: dict[str, Any]) -> Config:
    """Its fields, and those of the whole model that bear on its stages."""
    config = whole = Config(name, fields)
    for key in ("thinker_config", "text_config", "llm_config", "language_config"):
        config = config.part(key) if config.part(key).fields else config
    vision = whole.part("thinker_config").over(whole).get("vision_config")
    outer = {"architectures": fields.get("architectures"), "vision_config": vision}
    return Config(name, _DEFAULTS.get(config.model_type, {}) | config.fields | outer)


def is_path(name: str) -> bool:
    """Whether a model is meant to be on this machine, and not on the hub."""
    return Path(name).exists() or name.endswith(".json") or name.startswith((".", "/"))


def _locate(name: str) -> Path:
    if is_path(name):
        return Path(name, "config.json") if Path(name).is_dir() else Path(name)
    import huggingface_hub

    with on_the_hub(name):
        return Path(huggingface_hub.hf_hub_download(name, "config.json"))


@contextlib.contextmanager
def on_the_hub(name: str) -> Iterator[None]:
    """Says what to do about an error in fetching a model's files."""
    try:
        yield
    except Exception as error:  # Its errors share no class, and differ by release.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            raise StagewiseError(
                "bad-model",
                f"the hub does not let you read {name}: it is gated, private or "
                "misspelt. Accept its licence there and set HF_TOKEN, or pass its "
                "config.json.",
            ) from None
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        unread = Config(name, {})
        raise unread.fault(f"it is no path, and the hub says: {cause}") from None
