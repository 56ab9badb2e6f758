"""The methods of the Grad-ELLM study, by the names that its tables use."""

import dataclasses
import math
from typing import Any

import mechattr as ma

NC, NS = "π-Soft-NC", "π-Soft-NS"
OURS, PUBLISHED, LOG_ODDS = "Grad-ELLM", "Grad-ELLM, published", "Grad-ELLM, log-odds"
RECOMMENDED, CONVERGED, IXG = "Grad-ELLM, recommended", "IG, converged", "Input x Gradient"
OCCLUSION = "Control: occlusion"

BASELINES: dict[str, Any] = {
    "Attention": ma.Attention(),
    "Saliency": ma.Saliency.inseq(),
    IXG: ma.InputXGradient.inseq(),
    "IG": ma.IntegratedGradients.inseq(),
    "DeepLIFT": ma.DeepLIFT.inseq(),
    "Value Zeroing": ma.ValueZeroing(),
    "ReAGent": ma.ReAGent.inseq(),
    "Random": ma.Random(),
}
"""The paper's own. Its findings are judged against these alone."""

COMPARED: dict[str, Any] = {OURS: ma.GradELLM(), **BASELINES}

VARIANTS = {PUBLISHED: ma.GradELLM.published(), LOG_ODDS: ma.GradELLM(readout="log_odds")}

BEYOND: dict[str, Any] = {
    RECOMMENDED: dataclasses.replace(ma.GradELLM.recommended(), readout="log_odds"),
    "AttnLRP": ma.AttnLRP(),
    CONVERGED: dataclasses.replace(BASELINES["IG"], baseline="mean", steps=64, max_steps=256),
}

CONTROL = {OCCLUSION: ma.Occlusion(baseline="zero", readout="kl")}
"""It measures, token by token, what the metrics measure. One that cannot see this sees nothing."""


def ablations(layers: int) -> dict[str, Any]:
    return {
        "Last layer": ma.GradELLM(layers=1),
        "Last quarter": ma.GradELLM(layers=math.ceil(layers / 4)),
        "All layers": ma.GradELLM(layers=layers),
        "No loosening": ma.GradELLM(loosen=False),
    }
