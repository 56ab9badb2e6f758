"""Masks with the value at each, so that none is evaluated twice."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

Coalition = int
"""A mask as a set of bits: bit i is set where player i is kept."""


class MaskMemory:
    def __init__(self, evaluate: Callable[[Tensor], Tensor], n_players: int) -> None:
        self.evaluate, self.n_players = evaluate, n_players
        self.values: dict[Coalition, Tensor] = {}

    def __call__(self, masks: Bool[Tensor, "batch player"]) -> Tensor:
        wanted = coalitions(masks)
        self.learn(wanted)
        return torch.stack([self.values[coalition] for coalition in wanted])

    def unknown(self, wanted: Iterable[Coalition]) -> list[Coalition]:
        return [coalition for coalition in dict.fromkeys(wanted) if coalition not in self.values]

    def learn(self, wanted: Iterable[Coalition]) -> None:
        if new := self.unknown(wanted):
            self.values.update(zip(new, self.evaluate(self.masks(new)), strict=True))

    def masks(self, wanted: Iterable[Coalition]) -> Bool[Tensor, "batch player"]:
        width = (self.n_players + 7) // 8
        joined = b"".join(coalition.to_bytes(width, "little") for coalition in wanted)
        packed = np.frombuffer(joined, np.uint8).reshape(-1, width)
        bits = np.unpackbits(packed, axis=1, count=self.n_players, bitorder="little")
        return torch.from_numpy(bits.view(bool))


def coalitions(masks: Bool[Tensor, "batch player"]) -> list[Coalition]:
    packed = np.packbits(masks.numpy(), axis=1, bitorder="little")
    return [int.from_bytes(row.tobytes(), "little") for row in packed]
