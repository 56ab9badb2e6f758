"""Small games whose answers are known."""

import itertools

import numpy as np
import torch

import mechattr as ma


def all_masks(n):
    return torch.tensor(list(itertools.product([False, True], repeat=n)))


def random_game(n, seed):
    """Any value at all for each coalition."""
    table = torch.from_numpy(np.random.default_rng(seed).normal(size=2**n))
    return ma.Game(lambda masks: table[masks.long() @ 2 ** torch.arange(n)], n)


def polynomial(players, mobius):
    def value(masks):
        return sum(c * masks[:, list(t)].all(dim=1).double() for t, c in mobius.items())

    return ma.Game(value, players)


def exact(game):
    return ma.ProxySPEX(budget=2 ** len(game.players))(game)
