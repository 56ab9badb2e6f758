"""What the ProxySPEX study measures on one game. Each function yields records."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.stats
import sklearn.datasets
import torch
from interaction_games import Remembering, budget

import mechattr as ma

Records = Iterator[dict[str, Any]]
ALPHAS = (2, 4, 6, 8)


@dataclass(frozen=True)
class Case:
    """A game, its masks at α = 8, and the fresh masks that judge every fit."""

    game: Remembering
    samples: ma.Samples
    test: ma.Samples

    def judged(self, fit: Callable[[], ma.Spectrum]) -> dict[str, Any]:
        """The time is the processor's, without that spent in the model."""
        start = time.process_time() - self.game.seconds
        spectrum = fit()
        seconds = time.process_time() - self.game.seconds - start
        return {"r2": spectrum.r2_on(self.test), "calls": spectrum.calls, "seconds": seconds}


def fits(case: Case, orders: Sequence[int]) -> Records:
    others = {"LASSO": ma.LASSO()} | {f"FBII order {k}": ma.FBII(order=k) for k in orders}
    for name, fit in {"ProxySPEX": ma.ProxySPEX(), **others}.items():
        # The small budgets show where ProxySPEX draws level with SPEX.
        for alpha in (0.25, 0.5, 1) * (name == "ProxySPEX") + ALPHAS:
            if len(samples := case.samples[: budget(case.game, alpha)]) >= 24:
                yield {"method": name, "α": alpha} | case.judged(functools.partial(fit, samples))


def spex(case: Case, alphas: Sequence[int]) -> Records:
    """Its own few masks for R² come on top of the budget, and are not counted."""
    for alpha in alphas:
        fit = ma.SPEX(budget=budget(case.game, alpha) + 10, held_out=8)
        try:
            record = case.judged(functools.partial(fit, case.game))
        except ma.MechattrError as error:
            if "needs a budget" not in str(error):
                raise
            continue
        per_call = case.game.seconds / max(1, case.game.game.calls)
        yield record | {
            "method": "SPEX",
            "α": alpha,
            "calls": record["calls"] - 10,
            "call": per_call,
        }


def against_shapiq(case: Case, alpha: int) -> Records:
    """Each draws its own masks. Ours is timed up to Shapley values, where shapiq's ends."""
    import shapiq

    samples = case.samples[: budget(case.game, alpha)]

    class Peer(shapiq.ProxySPEX):
        def _refine(self, *arguments: Any) -> Any:
            self.terms = super()._refine(*arguments)  # It has no public way to its spectrum.
            return self.terms

    def theirs() -> ma.Spectrum:
        peer = Peer(n=len(case.game.players), index="SV", max_order=1, random_state=0)
        peer.approximate(len(samples), lambda masks: case.game.scalar(masks).numpy())
        return ma.Spectrum(case.game.players, peer.terms)

    def ours() -> ma.Spectrum:
        spectrum = ma.ProxySPEX()(samples)
        spectrum.shapley()
        return spectrum

    yield {"method": "ProxySPEX", "α": alpha} | case.judged(ours)
    yield {"method": "shapiq", "α": alpha} | case.judged(theirs)


def terms_kept(case: Case) -> Records:
    unrefitted = ma.ProxySPEX(terms=1000, refit=False)(case.samples)
    for k in (10, 25, 50, 100, 200, 1000):
        yield {"fit": "trees", "k": k, "r2": unrefitted.largest(k).r2_on(case.test)}
        yield {
            "fit": "refitted",
            "k": k,
            "r2": ma.ProxySPEX(terms=k)(case.samples).r2_on(case.test),
        }


def removal(case: Case) -> Records:
    """The real change when each fit's best words are removed. All have the same budget."""
    shapley = ma.KernelSHAP(budget=len(case.samples)).shapley(case.game)
    spectra = {
        "ProxySPEX": ma.ProxySPEX()(case.samples),
        "Shapley": ma.Spectrum(case.game.players, {x.players: -x.score / 2 for x in shapley}),
        "LASSO": ma.LASSO()(case.samples),
    }
    whole = float(case.samples.values[0])
    for name, spectrum in spectra.items():
        for r in (1, 2, 4, 8):
            change = abs(whole - float(case.game.scalar(spectrum.best_to_remove(r).mask[None])))
            yield {"method": name, "r": r, "change": change, "share": change / abs(whole)}


def shapley_errors(game: ma.Game, judge: int) -> Records:
    """Against KernelSHAP with `judge` calls, which is exact if that is all of them."""
    truth = np.asarray(ma.KernelSHAP(budget=judge, seed=1).shapley(game))
    for calls in (100, 1000):
        estimators: dict[str, Any] = {
            "KernelSHAP": ma.KernelSHAP(budget=calls),
            "ProxySPEX": ma.ProxySPEX(budget=calls, estimator="spectrum"),
            "From the trees": ma.ProxySPEX(budget=calls, estimator="trees"),
            "RegressionMSR": ma.ProxySPEX(budget=calls, estimator="msr"),
        }
        for name, estimator in estimators.items():
            found = np.asarray(estimator.shapley(game))
            ours, theirs = (set(np.argsort(-abs(x))[:10]) for x in (found, truth))
            yield {
                "method": name,
                "calls": calls,
                "MSE": float(np.mean((found - truth) ** 2)),
                "Spearman": float(scipy.stats.spearmanr(found, truth).statistic),
                "Top-10 recall": len(ours & theirs) / len(theirs),
            }


def hierarchy(everything: ma.Samples) -> Records:
    spectrum = ma.ProxySPEX()(everything)
    return ({"k": k, **spectrum.hierarchy(k)} for k in (8, 16, 32, 64))


def pruning(fitted: Any, samples: ma.Samples, tests: dict[str, Any]) -> Records:
    """Random search spends the same calls as the fits, a third on each number of heads."""
    spectra = {"ProxySPEX": ma.ProxySPEX()(samples), "LASSO": ma.LASSO()(samples)}
    n, rng = len(fitted.players), torch.Generator().manual_seed(0)
    energy = spectra["ProxySPEX"].energy(fitted.player_layers) | {"R²": spectra["ProxySPEX"].r2}
    chosen = {("Unpruned", n): torch.ones(n, dtype=torch.bool)}
    for kept in (n // 2, 2 * n // 3, 5 * n // 6):
        chosen |= {(name, kept): fit.best_to_keep(kept).mask for name, fit in spectra.items()}
        masks = torch.rand(len(samples) // 3, n, generator=rng).argsort(dim=1) < kept
        chosen["Random search", kept] = masks[fitted.scalar(masks).argmax()]
    masks = torch.stack(list(chosen.values()))
    values = {name: game.scalar(masks).tolist() for name, game in tests.items()}
    for row, (name, kept) in enumerate(chosen):
        yield {"method": name, "kept": kept, **{k: v[row] for k, v in values.items()}, **energy}


def training_data(size: int, point: int) -> Records:
    """Ridge regression on the handwritten digits of Alpaydin and Kaynak (1998)."""
    images, digits = sklearn.datasets.load_digits(return_X_y=True)
    images = images / np.linalg.norm(images, axis=1, keepdims=True)

    def learn(inputs: Any, labels: Any, test: Any) -> Any:
        gram = inputs.T @ inputs + 0.1 * np.eye(inputs.shape[1])
        return test @ np.linalg.solve(gram, inputs.T @ np.eye(10)[labels])

    tested = [-1 - point]
    game = ma.data_game(learn, images[:size], digits[:size], images[tested], digits[tested])
    samples = ma.Samples.draw(game)
    spectrum, (own,) = ma.ProxySPEX()(samples), game.same_class
    pairs = spectrum.strongest(2, 10, index="mobius", helpful=own)
    kinds = [pair.kind for pair in pairs]
    yield {
        "digit": int(digits[tested[0]]),
        "calls": len(samples),
        "ProxySPEX R²": spectrum.r2,
        "LASSO R²": ma.LASSO()(samples).r2,
        **{kind: kinds.count(kind) for kind in ("redundancy", "synergy", "mixed")},
        "of its own class": sum(bool(own[list(pair.players)].all()) for pair in pairs),
    }
