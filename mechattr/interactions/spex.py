"""SPEX (Kang et al., arXiv 2502.13870), through its authors' package."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import pydantic
import torch
from numpy.typing import ArrayLike

from mechattr.games.game import Game, require_game
from mechattr.games.memory import MaskMemory
from mechattr.interactions.samples import Samples, draw_masks, subject_of
from mechattr.interactions.spectrum import Spectrum
from mechattr.interactions.surrogate import doubt_about
from mechattr.support.errors import MechattrError, warn
from mechattr.support.settings import Count, Settings, describe

_GROUPS = {"num_subsample": 3, "num_repeat": 1}
_LEAST_BITS = 2


@dataclass(frozen=True, kw_only=True)
class SPEX(Settings):
    """Masks from a BCH code, and a decoder that peels off terms of up to about `degree` players.

    It finds terms with no lower-order part, which trees miss, but cannot reuse random masks. Its
    cost doubles in steps, so it takes the last step within `budget`: see the spectrum's `calls`.
    Of those, `held_out` random masks go to measuring R².
    """

    budget: Count = 4096
    degree: Count = 5
    held_out: Annotated[int, pydantic.Field(ge=8)] = 100
    target: int | None = None
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**32)] = 0

    def __call__(self, game: Game) -> Spectrum:
        try:
            from sparse_transform.qsft import qsft
            from sparse_transform.qsft.signals.input_signal_subsampled import SubsampledSignal
            from sparse_transform.qsft.utils.query import get_bch_decoder
        except ImportError as error:
            raise MechattrError('SPEX needs an extra: pip install "mechattr[spex]".') from error
        n = len(require_game(game).players)
        if n <= 2 * self.degree:
            raise MechattrError(
                f"A code of degree {self.degree} needs more than {2 * self.degree} players. For "
                f"{n}, ProxySPEX(budget={2**n}) is exact."
            )
        query = _GROUPS | {
            "query_method": "complex",
            "subsampling_method": "qsft",
            "delays_method_source": "joint-coded",
            "delays_method_channel": "identity-siso",
            "t": self.degree,
        }
        cost = functools.partial(SubsampledSignal.get_number_of_samples, n, t=self.degree, q=2)
        step = cost(b=0, query_args=query)
        bits = min(n - 1, (max(0, self.budget - self.held_out - 2) // step).bit_length() - 1)
        if bits < _LEAST_BITS:
            least = (step << _LEAST_BITS) + self.held_out + 2
            raise MechattrError(f"On {n} players SPEX needs a budget of at least {least}.")
        memory = MaskMemory(lambda masks: game.scalar(masks, self.target), n)

        def values(queries: ArrayLike) -> np.ndarray:
            return memory(torch.tensor(np.asarray(queries, dtype=bool))).numpy()

        with _numpy_seeded(self.seed):
            found = qsft.transform(
                SubsampledSignal(func=values, n=n, q=2, query_args=query | {"b": bits}),
                b=bits,
                reconstruct_method_source="coded",
                reconstruct_method_channel="identity-siso",
                source_decoder=get_bch_decoder(n, self.degree, "soft"),
                regress="lasso",
                **_GROUPS,
            )
        terms = {tuple(np.flatnonzero(t).tolist()): float(np.real(x)) for t, x in found.items()}
        masks = draw_masks(n, self.held_out + 2, self.seed)
        test = Samples(game.players, masks, memory(masks))
        seen = memory.masks(memory.values)
        subject = subject_of(game, self.target)
        samples = Samples(game.players, seen, memory(seen), target=self.target, subject=subject)
        spectrum = Spectrum(game.players, terms, samples=samples, method=describe(self))
        spectrum = replace(spectrum, r2=spectrum.r2_on(test))
        if doubt := doubt_about(spectrum):
            warn(f"{spectrum.method}: {doubt}.")
        return spectrum


@contextlib.contextmanager
def _numpy_seeded(seed: int) -> Iterator[None]:
    """The package draws from NumPy's global state, which is put back afterwards."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(state)
