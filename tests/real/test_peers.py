"""Agreement with peers and with exact values on pretrained models. `-rP` prints each difference."""

import importlib
import importlib.util
import sys
import types

import pytest
import torch

import mechattr as ma
from tests import brute_force, captum_peer, tiny
from tests.real.conftest import CHAT, GPT2, SST2, example, pair

pytestmark = pytest.mark.real


def report(what, name, ours, theirs):
    difference = float((ours - theirs).abs().max() / theirs.abs().max())
    print(f"{what} on {name}: {difference:.1e} of the largest score")
    return difference


@pytest.mark.parametrize("method", captum_peer.METHODS)
@pytest.mark.parametrize("name", [GPT2, CHAT, SST2])
def test_captum(name, method):
    difference = captum_peer.largest_difference(method, *pair(name), example(name))
    print(f"{method} against Captum on {name}: {difference:.1e} of the largest score")
    assert difference < 1e-3


@pytest.fixture
def lxt_rules(monkeypatch):
    """Applies lxt's patches to the classes of transformers, for one test."""
    if not (spec := importlib.util.find_spec("lxt")):
        pytest.skip("pip install --no-deps lxt")
    # Its packages import vision libraries on load; the modules with the rules do not.
    for package in ("efficient", "efficient.models"):
        empty = types.ModuleType(f"lxt.{package}")
        empty.__path__ = [f"{spec.submodule_search_locations[0]}/{package.replace('.', '/')}"]
        monkeypatch.setitem(sys.modules, f"lxt.{package}", empty)

    def apply(family, rules):
        patches = importlib.import_module("lxt.efficient.patches")
        for target, patch in getattr(
            importlib.import_module(f"lxt.efficient.models.{family}"), rules
        ).items():
            if isinstance(target, type):
                monkeypatch.setattr(target, "forward", target.forward)
                patch(target)
            else:  # Its own patch also replaces a registry that transformers 5 has changed.
                wrap = (
                    "wrap_attention_forward" if rules == "attnLRP" else "cp_wrap_attention_forward"
                )
                attention = getattr(patches, wrap)(target.eager_attention_forward)
                monkeypatch.setattr(target, "eager_attention_forward", attention)

    return apply


@pytest.mark.parametrize(("ours", "theirs"), [("attn", "attnLRP"), ("cp", "cp_LRP")])
@pytest.mark.parametrize(("name", "family"), [(GPT2, "gpt2"), (CHAT, "llama")])
def test_lxt(lxt_rules, name, family, ours, theirs):
    (weights, model), explained = pair(name), example(name)
    scores = ma.AttnLRP(rules=ours)(model, explained).scores
    lxt_rules(family, theirs)
    e = tiny.plain_embeddings(weights, explained).requires_grad_()
    values = tiny.plain_values(weights, explained, e[None])[0]
    expected = [
        (torch.autograd.grad(f, e, retain_graph=True)[0] * e.detach()).sum(-1) for f in values
    ]
    assert report(f"{theirs} against lxt", name, scores, torch.stack(expected)) < 1e-3


def plain_game(name, explained, positions):
    """The masking game on plain `transformers`."""
    weights, model = pair(name)
    e, table = tiny.plain_embeddings(weights, explained), weights.get_input_embeddings().weight
    tokenizer = model.hooked.tokenizer
    fill = table[tokenizer.mask_token_id if name == SST2 else tokenizer.encode(" ")[0]]

    @torch.no_grad()
    def value(masks):
        embeddings = e.repeat(len(masks), 1, 1)
        embeddings[:, positions] = torch.where(masks[..., None], e[positions], fill)
        return torch.cat([tiny.plain_values(weights, explained, x) for x in embeddings.split(32)])

    return ma.Game(value, len(positions))


@pytest.mark.parametrize(
    ("name", "text"),
    [(GPT2, "The capital of France is the"), (SST2, "very little positive can be said about it")],
)
def test_exact_shapley_and_owen_values(name, text):
    model = pair(name)[1]
    explained = model.example(text, readout="logit")
    positions = explained.user_text.nonzero()[:, 0]
    game = plain_game(name, explained, positions)
    shapley, owen = (
        brute_force.shapley(game),
        brute_force.owen(game, brute_force.balanced(range(len(positions)))),
    )
    sampled = ma.KernelSHAP(budget=2 ** len(positions) // 2)
    for what, method, exact, tolerance in [
        ("KernelSHAP, enumerated, against Shapley", ma.KernelSHAP(), shapley, 1e-3),
        ("KernelSHAP, half the masks, against Shapley", sampled, shapley, 0.5),
        ("PartitionSHAP against Owen", ma.PartitionSHAP(), owen, 1e-3),
    ]:
        assert report(what, name, method(model, explained).scores[:, positions], exact) < tolerance


@pytest.mark.parametrize("name", [GPT2, CHAT, SST2])
def test_deeplift_conserves(name):
    gap = ma.DeepLIFT()(pair(name)[1], example(name)).checks["relative_gap"]
    print(f"DeepLIFT's completeness gap on {name}: {gap:.1e} of the rise")
    assert gap < 1e-2
