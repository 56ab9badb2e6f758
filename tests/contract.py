"""Every method and metric, and how the tests call one."""

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny

# Between batch sizes, in float32, as a share of the largest score.
TOLERANCE = 1e-4
# Few enough to be exact: trees can split differently on values that differ by rounding.
SPANS = {"subject": "sky", "colour": "blue"}
METHODS = [
    ma.GradELLM(),
    ma.GradELLM.recommended(),
    ma.GradLRP(),
    ma.Attention(),
    ma.Rollout(),
    ma.Saliency(),
    ma.InputXGradient(),
    ma.IntegratedGradients(steps=5),
    ma.DeepLIFT(),
    ma.DeepLIFT(rules="captum"),
    ma.AttnLRP(),
    ma.AttnLRP(rules="cp"),
    ma.GIM(),
    ma.ValueZeroing(),
    ma.ReAGent(steps=2, probes=3),
    ma.Occlusion(),
    ma.KernelSHAP(budget=64),
    ma.PartitionSHAP(budget=10),
    ma.Perturbation(units=None),
    ma.CLP(units=None),
    ma.Infill(units=None, filler=lambda before, text, after: " cat"),
    ma.AttentionXIG(steps=2),
    ma.ContextCite(units=None, ablations=12),
    ma.ARCJSD(units=None),
    ma.AT2(weights=torch.linspace(-1, 2, 12).view(tiny.LAYERS, tiny.HEADS).tolist()),
    ma.ProxySPEX(units=SPANS),
    ma.CAGE(ma.CLP(), units=None),
    ma.Random(),
    ma.Uniform(),
]
SMALL = {"grid": (0.3, 0.7), "draws": 2}
METRICS = [
    ma.Necessity(),
    ma.SoftNC(draws=3),
    ma.SoftNS(draws=3),
    ma.PiSoftNC(**SMALL),
    ma.PiSoftNS(**SMALL, routing=ma.fixed),
    ma.Deletion(),
    ma.Insertion(),
    ma.Comprehensiveness(),
    ma.Sufficiency(),
    ma.AUPRC(),
    ma.TokenF1(),
    ma.TokenClassMass(),
    ma.Coverage(pool=False),
    ma.RISE(pool=False),
    ma.MAS(pool=False),
    ma.TopKDrop(pool=False),
    ma.LDS(pool=False, masks=8),
]
JUDGES = [
    ma.SeedStability(runs=2),
    ma.BaselineStability(),
    ma.InputStability(tolerance=1),
    ma.Specificity(answers=1),
    ma.Cost(runs=1),
]
NEVER_RUN_THE_MODEL = (ma.Random, ma.Uniform, ma.AUPRC, ma.TokenF1, ma.TokenClassMass, ma.Coverage)
HOOK = "blocks.1.attn.hook_z"

EXPECTED_DOUBTS = pytest.mark.filterwarnings(
    "ignore:.*(completeness gap|no probe stopped|no edit changed)"
)


def outcome(thing, model, example):
    """Every number that the method or metric gives, after checking its form."""
    if thing in METHODS:
        found = thing(model, example)
        scores = found.by_token() if isinstance(thing, ma.ProxySPEX) else found.scores
        scores = scores.float() if isinstance(thing, ma.CAGE) else scores
        assert (scores.shape, scores.dtype) == (
            (len(example.targets), len(example.tokens)),
            torch.float32,
        )
        for row, t in enumerate([] if example.is_classification else example.read_positions):
            assert not scores[row, t + 1 :].any()
        return scores
    if thing in JUDGES:
        score = thing(model, ma.Occlusion(), example)
        counted = [score.details[key] for key in ("forward", "kept") if key in score.details]
        timed_or_void = isinstance(thing, ma.Cost) or counted == [0]
        return torch.tensor(counted if timed_or_void else [score.value]).float()
    score = thing(model, ma.Random()(model, example))
    curve = [] if score.curve is None else score.curve.tolist()
    scales = [score.details.get(key, 0) for key in ("d0", "drop", "fall")]
    return torch.tensor([score.value, *score.steps.values(), *curve, *scales])


def close(ours, theirs):
    assert_close(ours, theirs, atol=TOLERANCE * max(1.0, float(theirs.abs().max())), rtol=0)


def example_for(thing, family):
    model = tiny.model(family)
    example = (
        tiny.example(model, gold=["blue"])
        if family in tiny.DECODERS
        else tiny.sensitive_example(model)
    )
    if isinstance(thing, ma.CAGE) and example.is_classification:
        pytest.skip("A classifier has no graph")
    if isinstance(thing, ma.RISE):  # It is defined where the output needs the prompt.
        example = model.example(example.prompt, None)
    return example
