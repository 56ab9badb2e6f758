"""Owen values over a binary tree of adjacent players, as in shap's Partition explainer."""

import heapq
from collections.abc import Collection
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.games.game import Game
from mechattr.games.memory import MaskMemory
from mechattr.support.errors import MechattrError

# Nodes expanded per batch. It is fixed, so that the result does not depend on the batch size.
_ROUND = 8


class _Node(NamedTuple):
    """Players `first:stop`, joining the coalition `context`, a bit set. Ties go by position."""

    priority: float
    first: int
    stop: int
    context: int
    weight: float


def partition_shap(game: Game, budget: int, cuts: Collection[int] = ()) -> Float[Tensor, "player"]:
    """Split the largest weighted gain first; nodes left over share theirs equally.

    The tree is balanced, but splits at one of `cuts` (word boundaries) wherever it can.
    """
    if budget < 2:
        raise MechattrError(f"A budget of {budget} cannot cover the empty and the full input.")
    n = len(game.players)
    memory = MaskMemory(lambda masks: game(masks)[:, 0], n)
    known = memory.values

    def credit(first: int, stop: int, context: int, weight: float) -> float:
        return weight * (float(known[context | _bits(first, stop)]) - float(known[context]))

    def halves(node: _Node) -> tuple[tuple[int, int], tuple[int, int]]:
        inner = range(node.first + 1, node.stop)
        choices = [cut for cut in inner if cut in cuts] or inner
        middle = min(choices, key=lambda cut: (abs(2 * cut - node.first - node.stop), -cut))
        return (node.first, middle), (middle, node.stop)

    memory.learn([0, _bits(0, n)])
    queue, settled = [_Node(0.0, 0, n, 0, 1.0)], []
    while queue:
        expanding: list[_Node] = []
        wanted: set[int] = set()
        while queue and len(expanding) < _ROUND:
            node = heapq.heappop(queue)
            if node.stop - node.first > 1:
                needs = {node.context | _bits(*half) for half in halves(node)} - known.keys()
                if len(known) + len(wanted | needs) <= budget:
                    expanding.append(node)
                    wanted |= needs
                    continue
            settled.append(node)
        memory.learn(sorted(wanted))
        for node in expanding:
            left, right = halves(node)
            for half, other in ((left, right), (right, left)):
                for context in (node.context, node.context | _bits(*other)):
                    child = (*half, context, node.weight / 2)
                    heapq.heappush(queue, _Node(-abs(credit(*child)), *child))
    values = torch.zeros(n, dtype=torch.float64)
    for node in settled:
        values[node.first : node.stop] += credit(*node[1:]) / (node.stop - node.first)
    return values


def _bits(first: int, stop: int) -> int:
    return (1 << stop) - (1 << first)
