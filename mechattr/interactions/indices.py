"""From a Fourier spectrum to interaction indices, by loops over the subsets of its terms."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from math import comb

from mechattr.interactions.fourier import Terms, up_to
from mechattr.support.errors import MechattrError

_MOST_SETS = 2**22


def _spread(terms: Terms, order: int, weight: Callable[[int, int], float]) -> Terms:
    """For each T of up to `order` players, the sum over U ⊇ T of weight(|T|, |U|) terms[U]."""
    total: Terms = defaultdict(float)
    for players, value in terms.items():
        for size in range(min(order, len(players)) + 1):
            if share := weight(size, len(players)):
                for subset in itertools.combinations(players, size):
                    total[subset] += share * value
    return dict(total)


def mobius(fourier: Terms) -> Terms:
    """M, with f(S) = Σ M(T) over T ⊆ S. One player at a time, so no pair of sets is visited."""
    if (degree := max(map(len, fourier))) > _MOST_SETS.bit_length():
        raise MechattrError(
            f"A term of {degree} players has 2^{degree} Möbius values, too many to list. Use "
            "shapley(order) or banzhaf(order)."
        )
    total, holding = defaultdict(float, fourier), defaultdict(list)
    for players in fourier:
        for player in players:
            holding[player].append(players)
    for player in sorted(holding):
        for players in holding[player]:
            rest = tuple(other for other in players if other != player)
            if rest not in total:
                for other in rest:
                    holding[other].append(rest)
            total[rest] += total[players]
    return {players: (-2) ** len(players) * value for players, value in total.items()}


def banzhaf(fourier: Terms, order: int) -> Terms:
    return {t: (-2) ** len(t) * value for t, value in fourier.items() if len(t) <= order}


def shapley(fourier: Terms, order: int) -> Terms:
    """Grabisch and Roubens (1999); at order 1 the Shapley value."""
    return _spread(fourier, order, lambda t, u: 0 if (u - t) % 2 else (-2) ** t / (u - t + 1))


def faith_banzhaf(fourier: Terms, order: int) -> Terms:
    """Tsai, Yeh and Ravikumar, arXiv 2203.00870."""
    return mobius(up_to(fourier, order))


def faith_shapley(fourier: Terms, order: int) -> Terms:
    """Tsai, Yeh and Ravikumar, arXiv 2203.00870."""

    def weight(t: int, u: int) -> float:
        if u <= order:
            return float(t == u)
        share = comb(order, t) * comb(u - 1, order) / comb(u + order - 1, order + t)
        return (-1) ** (order - t) * t / (order + t) * share

    return _spread(mobius(fourier), order, weight)


def shapley_taylor(fourier: Terms, order: int) -> Terms:
    """Dhamdhere, Agarwal and Sundararajan, arXiv 1902.05622."""
    return _spread(
        mobius(fourier), order, lambda t, u: 1 / comb(u, order) if t == order else float(t == u)
    )


def influence(fourier: Terms) -> Terms:
    return _spread({t: value**2 for t, value in fourier.items()}, 1, lambda t, _: t)


INDICES: dict[str, Callable[[Terms, int], Terms]] = {
    "shapley": shapley,
    "banzhaf": banzhaf,
    "mobius": lambda fourier, order: up_to(mobius(fourier), order),
    "faith_shapley": faith_shapley,
    "faith_banzhaf": faith_banzhaf,
    "shapley_taylor": shapley_taylor,
}
