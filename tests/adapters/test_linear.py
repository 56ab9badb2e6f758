"""Large linear layers on a CPU give what torch's own give."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import mechattr as ma
from mechattr.adapters import linear
from tests import tiny

close = functools.partial(assert_close, atol=1e-4, rtol=1e-4)
needs_layers = pytest.mark.skipif(not tiny.IS_BRIDGE, reason="A HookedTransformer has no nn.Linear")


@pytest.fixture(params=[False, True], ids=["torch", "oneDNN"], scope="module", autouse=True)
def kernel(request):
    if request.param and not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("This torch has no oneDNN")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear, "prefers_onednn", lambda: request.param)
        for family in ("gpt2", "llama", "bert"):
            tiny.model(family)  # Other tests share these, and must get them as they are.
        patch.setattr(linear, "LEAST_WEIGHTS", 0)
        yield


def layer(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = Conv1D(6, 5) if kind == "conv" else torch.nn.Linear(5, 6, bias=kind != "plain")
        if kind == "slice":  # As a bridge cuts queries out of a fused weight.
            module.weight = torch.nn.Parameter(torch.randn(5, 18)[:, 6:12].T)
    return module.requires_grad_(False), linear.large_layers([module])[module]


@pytest.mark.parametrize("kind", ["plain", "bias", "conv", "slice"])
@given(
    seed=st.integers(0, 999),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 30)),
    live=st.integers(0, 30),
    share=st.sampled_from([0.1, 0.7, 1.0]),
)
def test_values_and_gradients_are_torchs_whichever_rows_are_zero(kind, seed, shape, live, share):
    (module, forward), rng = layer(kind), torch.Generator().manual_seed(seed)
    x = torch.randn(shape[1], shape[0], 5, generator=rng).transpose(0, 1)
    x = x.contiguous() if kind == "conv" else x  # Its own code takes no other.
    close(forward(x), expected := module(x.requires_grad_()))
    weights = torch.randn(expected.shape, generator=rng)
    weights *= torch.rand(expected.shape, generator=rng) < share
    weights[:, live:] = 0
    close(*(torch.autograd.grad(y, x, weights)[0] for y in (forward(x), expected)))


def test_many_targets_go_back_at_once_as_they_do_in_turn():
    (module, forward), x = layer("bias"), torch.linspace(-1, 1, 15).view(3, 5).requires_grad_()
    weights, y = torch.linspace(-1, 1, 4 * 18).view(4, 3, 6).tril(), forward(x)
    weights[1, 2] = 0
    (found,) = torch.vmap(lambda own: torch.autograd.grad(y, x, own))(weights)
    close(found, weights @ module.weight)


def test_nan_is_no_zero():
    x, weights = torch.ones(3, 5, requires_grad=True), torch.zeros(3, 6)
    weights[1, 4] = torch.nan
    (found,) = torch.autograd.grad(layer("bias")[1](x), x, weights)
    assert found.isnan().all(dim=1).tolist() == [False, True, False]


def test_second_derivatives_transforms_and_training_still_work():
    (module, forward), x = layer("bias"), torch.linspace(-1, 1, 5)
    functional = torch.autograd.functional
    for transform in (
        lambda f: functional.hessian(lambda x: f(x).tanh().sum(), x),
        lambda f: functional.jacobian(f, x, vectorize=True),
        lambda f: torch.func.jacfwd(f)(x),
        lambda f: torch.func.jacrev(f)(x),
    ):
        close(transform(forward), transform(module))
    module.requires_grad_()
    close(*(torch.autograd.grad(f(x).sum(), module.weight)[0] for f in (forward, module)))


@needs_layers
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_methods_give_the_same_scores(family, monkeypatch):
    hooked = tiny.model(family).hooked
    fast = ma.Model(hooked, batch_size=1)
    monkeypatch.setattr(linear, "LEAST_WEIGHTS", 2**30)
    plain, example = ma.Model(hooked), tiny.example(fast)
    assert len(fast.adapter._layers) > len(plain.adapter._layers)
    for method in (ma.Saliency(), ma.AttnLRP(), ma.GIM(), ma.DeepLIFT(), ma.Occlusion()):
        close(method(fast, example).scores, method(plain, example).scores)


@needs_layers
def test_a_targets_backward_pass_multiplies_no_later_position(monkeypatch):
    model, rows, product = ma.Model(tiny.model("llama").hooked, batch_size=1), [], linear.product
    example = model.example(list(range(10, 15)), [7, 8, 9])
    ma.Saliency()(model, example)

    def counted(x, *others):
        if len(others) == 1:  # Going back, there is no bias.
            rows.append(x.shape[:-1].numel())
        return product(x, *others)

    monkeypatch.setattr(linear, "product", counted)
    ma.Saliency()(model, example)
    _, *by_layer = rows  # The unembedding, and then each target's seven layers in each block.
    for target, own in enumerate(torch.tensor(by_layer).view(3, tiny.LAYERS, 7)):
        assert own.max() == 5 + target
        assert own[0].tolist().count(1) == 5  # At the top, only keys and values reach further.
