"""Boosted trees on masks, and their exact spectrum and Shapley values."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import comb
from typing import Any

import lightgbm
import numpy as np
from jaxtyping import Float

from mechattr.interactions.fourier import Terms, members
from mechattr.interactions.surrogate import Masks, Values, folds

Node = dict[str, Any]
_MOST_TREES, _PATIENCE, _LEAST_GAIN = 2000, 40, 1e-5


def boost(
    masks: Masks,
    values: Values,
    depths: Sequence[int],
    rates: Sequence[float],
    sizes: Sequence[int] | None,
    tested_folds: int,
) -> lightgbm.Booster:
    """The trees with the least validation error. With no `sizes`, they grow until it levels off."""
    fixed = {
        "objective": "l2",
        "min_data_in_leaf": int(np.clip(len(masks) // 20, 2, 20)),
        "min_data_in_bin": 1,
        "feature_pre_filter": False,
        # One thread gives the same trees everywhere, and is the fastest on tables this small.
        "num_threads": 1,
        "force_row_wise": True,
        "verbose": -1,
    }
    data, fold = lightgbm.Dataset(masks.astype(np.float32), values, params=fixed), folds(masks)
    splits = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(tested_folds)]

    def trials() -> Iterator[tuple[float, int, dict[str, Any]]]:
        for depth, rate in itertools.product(depths, rates):
            settings = fixed | {"max_depth": depth, "learning_rate": rate}
            stop = lightgbm.early_stopping(_PATIENCE, verbose=False, min_delta=_LEAST_GAIN)
            most = max(sizes or [_MOST_TREES])
            found: Any = lightgbm.cv(
                settings, data, most, splits, callbacks=[] if sizes else [stop]
            )
            errors = found["valid l2-mean"]
            for size in sizes or [len(errors)]:
                # All the masks support more trees than four fifths of them did.
                yield errors[size - 1], size if sizes else size * 5 // 4, settings

    _, size, settings = min(trials(), key=lambda trial: trial[0])
    return lightgbm.train(settings, data, size)


def _roots(booster: lightgbm.Booster) -> list[Node]:
    """A left child has its player absent. Leaves include the learning rate and the mean."""
    return [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]


def spectrum(booster: lightgbm.Booster) -> Terms:
    def of(node: Node) -> dict[int, float]:
        if "leaf_value" in node:
            return {0: node["leaf_value"]}
        absent, kept, terms = of(node["left_child"]), of(node["right_child"]), {}
        # No path splits twice on one player, so neither side holds it yet.
        for bits in absent.keys() | kept.keys():
            left, right = absent.get(bits, 0.0), kept.get(bits, 0.0)
            terms[bits] = (left + right) / 2
            terms[bits | 1 << node["split_feature"]] = (left - right) / 2
        return terms

    total: dict[int, float] = defaultdict(float)
    for root in _roots(booster):
        for bits, value in of(root).items():
            total[bits] += value
    return {members(bits): value for bits, value in total.items() if value or not bits}


def shapley(booster: lightgbm.Booster) -> Float[np.ndarray, "n"]:
    """Leaf by leaf, with no expansion into terms and so no truncation."""
    total = [0.0] * booster.num_feature()

    def visit(node: Node, kept: list[int], absent: list[int]) -> None:
        if "leaf_value" not in node:
            visit(node["left_child"], kept, [*absent, node["split_feature"]])
            visit(node["right_child"], [*kept, node["split_feature"]], absent)
            return
        share = node["leaf_value"] / comb(len(kept) + len(absent), len(kept))
        for players, sign in ((kept, 1), (absent, -1)):
            for player in players:
                total[player] += sign * share / len(players)

    for root in _roots(booster):
        visit(root, [], [])
    return np.array(total)
