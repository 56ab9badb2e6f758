"""What every method and every metric promises, on every family."""

import copy
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.cli import catalog
from mechattr.support.settings import describe
from tests import tiny

# Between batch sizes, in float32, as a share of the largest score.
TOLERANCE = 1e-4
# Few enough to be exact: trees can split differently on values that differ by rounding.
SPANS = {"subject": "sky", "colour": "blue"}
METHODS = [
    ma.GradELLM(),
    ma.GradELLM.recommended(),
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
# Repeating, interrupting and half precision hardly depend on the family.
MOST_DIFFERENT = ("gpt2", "llama", "gemma2", "bert")
HOOK = "blocks.1.attn.hook_z"

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(completeness gap|no probe stopped|no edit changed)"
)


def test_the_contract_and_the_command_line_cover_every_export():
    classes = {getattr(ma, name) for name in ma.__all__}
    settings = {c for c in classes if isinstance(c, type) and "Settings" in str(c.__mro__)} - {
        ma.BALOR,
        ma.Decoding,
        ma.EAP,
        ma.EAPIG,
        ma.EdgePatching,
        ma.FBII,
        ma.Scope,
        ma.LASSO,
        ma.MaskedLM,
        ma.SPEX,
        ma.Task,
    }
    assert {type(thing) for thing in METHODS + METRICS + JUDGES} == settings
    assert {type(catalog.find(name)) for name in catalog.METHODS + catalog.METRICS} == settings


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


def state(model):
    hooked = model.hooked
    modules = model.adapter.modules
    tokenizer = hooked.tokenizer
    return {
        "weights": [
            (p.detach().sum().item(), p.requires_grad, p.grad) for p in hooked.parameters()
        ],
        "modules": [
            (m.training, *m._forward_hooks, *m._forward_pre_hooks, *m._backward_hooks)
            for m in modules
        ],
        "config": copy.copy(vars(hooked.cfg)),
        "tokenizer": (tokenizer.padding_side, tokenizer.special_tokens_map, len(tokenizer)),
        "random": (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
        ),
        "grad": torch.is_grad_enabled(),
    }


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


@pytest.mark.parametrize("thing", METHODS + METRICS + JUDGES, ids=describe)
def test_the_contract(family, thing):
    model, example = tiny.model(family), example_for(thing, family)
    before = state(model)
    result = outcome(thing, model, example)
    assert result.isfinite().all()
    thorough = family in MOST_DIFFERENT
    assert not thorough or outcome(thing, model, example).equal(result)
    for size in (1, 4) if thorough else (1,):
        close(outcome(thing, ma.Model(model.hooked, batch_size=size), example), result)
    assert state(model) == before

    def halve_a_head(z, hook):
        z[:, :, 1] *= 0.5
        return z

    edited = model.under(ma.Site("z", layers=1, heads=1).edit(lambda z: z * 0.5, pointwise=True))
    by_site = outcome(thing, edited, example)
    with model.hooked.hooks(fwd_hooks=[(HOOK, halve_a_head)]):
        hooked = state(model)
        by_hook = outcome(thing, model, example)
        assert state(model) == hooked
    if not isinstance(thing, ma.Cost):  # The plain path spends passes on checking the hook.
        close(by_hook, by_site)
    if not isinstance(thing, NEVER_RUN_THE_MODEL):
        assert thing in JUDGES or isinstance(thing, ma.LDS) or not by_site.equal(result)
    if thorough and not isinstance(thing, NEVER_RUN_THE_MODEL):

        def fail(z):
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            outcome(thing, model.under(ma.Site("z", layers=1).edit(fail, pointwise=True)), example)
    assert state(model) == before
    if thorough:
        assert outcome(thing, tiny.model(family, torch.bfloat16), example).isfinite().all()


@pytest.mark.parametrize("name", MOST_DIFFERENT)
@pytest.mark.parametrize("thing", METHODS + METRICS, ids=describe)
def test_edits_by_position_by_span_and_from_a_counterfactual(name, thing):
    """With every shortcut, each gives what it gives in whole passes, one sequence at a time."""
    if isinstance(thing, NEVER_RUN_THE_MODEL):
        pytest.skip("It does not run the model")
    model, plain = tiny.model(name), example_for(thing, name)
    other = plain.prompt.replace("sky is", "cat in")
    target = plain.targets[0] if plain.is_classification else list(plain.targets)
    example = model.example(plain.prompt, target, spans={"noun": "sky is"}, counterfactual=other)
    edited = model.under(
        ma.steer(
            ma.Site("resid_mid", layers=0, positions=[3, -1]), 0.1 * torch.linspace(-1, 1, 32)
        ),
        ma.ablate(ma.Site("z", layers=0, heads=1, positions="noun")),
        ma.patch(ma.Site("v", layers=1, heads=0, positions="noun")),
        ma.patch(ma.Site("z", layers=2, heads=[0, 2])),
    )
    if isinstance(thing, ma.RISE):
        example = edited.example(example, None)
    result = outcome(thing, edited, example)
    with model.hooked.hooks(fwd_hooks=[(HOOK, lambda z, hook: z)]):
        close(result, outcome(thing, edited, example))
    assert isinstance(thing, ma.LDS) or not result.equal(outcome(thing, model, example))
