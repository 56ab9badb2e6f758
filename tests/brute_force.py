"""Shapley and Owen values from their definitions."""

import itertools
import math

import torch


def table(game):
    """The value of every coalition, keyed by its set of players."""
    masks = list(itertools.product([False, True], repeat=len(game.players)))
    keys = (frozenset(itertools.compress(itertools.count(), mask)) for mask in masks)
    return dict(zip(keys, game(masks).double(), strict=True))


def shapley(game):
    values, n = table(game), len(game.players)

    def value(i):
        others = (s for s in values if i not in s)
        return sum((values[s | {i}] - values[s]) / (n * math.comb(n - 1, len(s))) for s in others)

    return torch.stack([value(i) for i in range(n)], dim=1)


def balanced(leaves):
    half = (len(leaves) + 1) // 2
    return leaves[0] if len(leaves) == 1 else (balanced(leaves[:half]), balanced(leaves[half:]))


def owen(game, tree):
    """The mean marginal gain over every order that keeps each subtree together."""

    def orders(node):
        if isinstance(node, int):
            return [[node]]
        pairs = itertools.product(*map(orders, node))
        return [order for a, b in pairs for order in (a + b, b + a)]

    values, every = table(game), orders(tree)
    total = torch.zeros(len(values[frozenset()]), len(game.players), dtype=torch.float64)
    for order in every:
        for k, player in enumerate(order):
            total[:, player] += values[frozenset(order[: k + 1])] - values[frozenset(order[:k])]
    return total / len(every)
