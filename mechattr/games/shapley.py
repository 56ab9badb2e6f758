"""Estimators for any game.

`kernel_shap` gives Shapley values by constrained regression (Lundberg and Lee, arXiv 1705.07874).
`partition_shap` gives Owen values over a binary tree of adjacent players, as in shap's explainer.
"""

import heapq
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.games.game import Game, MaskMemory
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import require_few_masks

# Nodes expanded per batch. It is fixed, so that the result does not depend on the batch size.
_ROUND = 8


def kernel_shap(
    game: Game, budget: int, rng: torch.Generator, seen: Sequence[int] | None = None
) -> Float[Tensor, "target player"]:
    """Exact if all 2^n masks fit the budget, which counts the empty and the full one.

    Target t is fitted on the first `seen[t]` players. The same masks serve them all, because the
    Shapley kernel on n players, restricted to fewer, is the Shapley kernel on those.
    """
    n = len(game.players)
    require_few_masks(min(budget, 2**n), n, "budget")
    masks, weights = _enumerate(n) if 2**n <= budget else _sampled_masks(n, budget - 2, rng)
    _require_rank(masks, budget)
    ends = torch.tensor([[False], [True]]).expand(2, n)
    values = game(torch.cat([ends, masks])).double()
    gains, totals = values[2:] - values[0], values[1] - values[0]
    shapley = torch.zeros(len(totals), n, dtype=torch.float64)
    for target, m in enumerate(seen or [n] * len(totals)):
        if m:
            shapley[target, :m] = _fit(
                masks[:, :m], weights, gains[:, target], float(totals[target])
            )
    return shapley


def _enumerate(n: int) -> tuple[Bool[Tensor, "mask player"], Float[Tensor, "mask"]]:
    masks = (torch.arange(1, 2**n - 1)[:, None] >> torch.arange(n) & 1).bool()
    kernel = [(n - 1) / (math.comb(n, size) * size * (n - size)) for size in range(1, n)]
    return masks, torch.tensor(kernel, dtype=torch.float64)[masks.sum(dim=1) - 1]


def _sampled_masks(
    n: int, count: int, rng: torch.Generator
) -> tuple[Bool[Tensor, "mask player"], Float[Tensor, "mask"]]:
    """Sizes in proportion to the kernel, each subset with its complement; so no more weighting."""
    if count < 2:
        return torch.zeros(0, n, dtype=torch.bool), torch.zeros(0)
    sizes = torch.arange(1, n)
    drawn = sizes[torch.multinomial(1 / (sizes * (n - sizes)), count // 2, True, generator=rng)]
    masks = torch.rand(count // 2, n, generator=rng).argsort(dim=1) < drawn[:, None]
    # A mask drawn twice is evaluated once and counts twice.
    masks, repeats = torch.cat([masks, ~masks]).unique(dim=0, return_counts=True)
    return masks, repeats.double()


def _design(masks: Bool[Tensor, "mask player"]) -> Float[Tensor, "mask free"]:
    """The last player's value is the total less the others', which makes the sum exact."""
    return masks[:, :-1].double() - masks[:, -1:].double()


def _require_rank(masks: Bool[Tensor, "mask player"], budget: int) -> None:
    n = masks.shape[1]
    if budget < 2 or (
        n > 1 and (len(masks) < n or torch.linalg.matrix_rank(_design(masks)) < n - 1)
    ):
        raise MechattrError(
            f"A budget of {budget} passes cannot tell {n} players apart. Raise it to "
            f"{max(8 * n, 2 * budget)} or more, or use fewer players, such as ma.words."
        )


def _fit(
    masks: Bool[Tensor, "mask player"],
    weights: Float[Tensor, "mask"],
    gains: Float[Tensor, "mask"],
    total: float,
) -> Float[Tensor, "player"]:
    design = _design(masks)
    weighted = design.T * weights
    others = torch.linalg.solve(
        weighted @ design, weighted @ (gains - masks[:, -1].double() * total)
    )
    return torch.cat([others, (total - others.sum())[None]])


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
