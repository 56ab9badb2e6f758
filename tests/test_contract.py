"""What every method and every metric promises, on every family."""

import copy
import random

import numpy as np
import pytest
import torch

import mechattr as ma
from mechattr.cli import catalog
from mechattr.support.settings import describe
from tests import tiny
from tests.contract import (
    EXPECTED_DOUBTS,
    HOOK,
    JUDGES,
    METHODS,
    METRICS,
    NEVER_RUN_THE_MODEL,
    close,
    example_for,
    outcome,
)

pytestmark = EXPECTED_DOUBTS


# Repeating, interrupting and half precision hardly depend on the family.
MOST_DIFFERENT = ("gpt2", "llama", "gemma2", "bert")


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
