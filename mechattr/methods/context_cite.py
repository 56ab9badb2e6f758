"""ContextCite (Cohen-Wang et al., arXiv 2409.00729)."""

import warnings
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic
import torch
from jaxtyping import Bool, Float
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.example import Example
from mechattr.core.units import Grouping, Units, group, output_units, sentences
from mechattr.games.baselines import Removal
from mechattr.games.likelihood import likelihood, source_units
from mechattr.games.method import Players
from mechattr.methods.base import method
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.support.limits import require_few_masks
from mechattr.support.seeds import stream
from mechattr.support.settings import Settings, describe


@dataclass(frozen=True, kw_only=True)
class ContextCite(Settings):
    """The weights of a sparse linear fit, from which sentences are kept to an output's log-odds.

    Each of `ablations` masks keeps a sentence with probability 0.5 and deletes the rest. All serve
    every sentence of the output, which itself always stays. `context`, a span's name or a piece of
    the prompt, keeps the query out of it; by default it is the span named "context", if any. If the
    example has a foil, or reads "kl" or a function, the fit is to that instead of the log-odds.
    """

    units: Players = sentences
    context: str | None = None
    ablations: Annotated[int, pydantic.Field(ge=2)] = 64
    alpha: Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)] = 0.01
    baseline: Removal = "delete"
    seed: int = 0

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        units = group(example, self.units)
        playing = source_units(example, units, self.context)
        require_few_masks(self.ablations, len(example.tokens), "ablations")
        rng = stream("context-cite", self.seed)
        masks = torch.rand(self.ablations, int(playing.sum()), generator=rng) < 0.5
        asked = example.reading_log_prob()
        samples = {
            "sources": playing.nonzero()[:, 0].tolist(),
            "masks": masks.int().tolist(),
            "less_foil": example.has_foil,
            "log_probs": likelihood(model, asked, units, playing, self.baseline)(masks).tolist(),
        }
        return self._fitted(example, units, output_units(example, units), samples)

    def refit(self, attribution: Attribution, rows: Grouping) -> Attribution:
        """Cite other parts of the output, such as `{"claim": "in 1889"}`, with no new pass."""
        if "log_probs" not in attribution.checks:
            raise MechattrError("Only an attribution from ContextCite can be refitted.")
        example = attribution.example
        units, wanted = group(example, self.units), output_units(example, group(example, rows))
        if units.cuts != attribution.columns.cuts:
            raise MechattrError("Refit the attribution as it was made, with the same `units`.")
        result = self._fitted(example, units, wanted, attribution.checks)
        result.origin, result.settings = attribution.origin, attribution.settings
        return result

    def _fitted(
        self, example: Example, units: Units, rows: Units, samples: dict[str, Any]
    ) -> Attribution:
        masks = torch.tensor(samples["masks"]).bool()
        log_probs = torch.tensor(samples["log_probs"], dtype=torch.float64)
        scores = torch.zeros(len(rows), len(units))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            for row, (first, stop) in zip(scores, rows.runs, strict=True):
                as_odds = example.reading_log_prob().readout == "log_prob"
                as_odds &= not samples.get("less_foil")  # A contrast is the log of odds already.
                span = log_probs[:, first:stop]
                row[samples["sources"]] = weights(masks, span, self.alpha, as_odds).float()
        flags = []
        if any(warning.category is ConvergenceWarning for warning in caught):
            flags.append("the fit did not converge; raise `alpha` or `ablations`")
        return Attribution(
            example,
            scores,
            columns=units,
            rows=rows,
            method=describe(self),
            checks=samples,
            flags=flags,
        )


def weights(
    masks: Bool[Tensor, "mask source"],
    values: Float[Tensor, "mask target"],
    alpha: float,
    as_odds: bool = True,
) -> Float[Tensor, "source"]:
    """LASSO on standardised masks, for the whole span's value divided by its length.

    With `as_odds` the values are log-probabilities, and the span's value is its log-odds.
    """
    total, length = values.sum(dim=1), values.shape[1]
    if as_odds:
        total = total.clamp(max=-1e-12)
        total = total - (-total.expm1()).log()
    scaler = StandardScaler()
    fit = Lasso(alpha, random_state=0)  # Unseeded, it would move numpy's global state.
    fit.fit(scaler.fit_transform(masks.double().numpy()), total.numpy() / length)
    return torch.from_numpy(fit.coef_ * length / scaler.scale_)
