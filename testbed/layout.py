"""Parallel layouts, written `TPxPP` or `TPxPP:layers,per,stage`."""

from typing import NamedTuple


class Layout(NamedTuple):
    tp: int
    pp: int
    partition: str = ""

    @classmethod
    def parse(cls, text):
        sizes, _, partition = text.partition(":")
        return cls(*map(int, sizes.split("x")), partition)

    @property
    def env(self):
        return {"VLLM_PP_LAYER_PARTITION": self.partition} if self.partition else {}
