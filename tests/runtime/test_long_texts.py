"""Fused attention and checkpoints give what the plain pass gives, and hold no whole pattern."""

import copy
import functools
import types

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mechattr as ma
from mechattr.adapters import fused
from mechattr.runtime import long_texts
from mechattr.support.settings import describe
from tests import contract, tiny
from tests.contract import close, outcome

pytestmark = contract.EXPECTED_DOUBTS
NEVER_FUSED = ("gpt_neo", "bloom")
RUN_THE_MODEL = [m for m in contract.METHODS if not isinstance(m, contract.NEVER_RUN_THE_MODEL)]
GO_BACK = [ma.InputXGradient(), ma.AttnLRP(), ma.GIM(), ma.IntegratedGradients(steps=2)]
LONG = 600


@pytest.fixture
def few_queries(monkeypatch):
    monkeypatch.setattr(fused, "QUERIES_AT_ONCE", 4)


def as_if_long(model):
    view = copy.copy(model)
    view.long_from = 2
    return view


def as_if_large(model):
    view = copy.copy(model)
    view.memory = 1
    return view


@tiny.needs_bridge
@pytest.mark.parametrize("method", RUN_THE_MODEL, ids=describe)
@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2"])
def test_every_method_gives_what_eager_attention_gives(name, method, few_queries):
    model, example = tiny.model(name), contract.example_for(method, name)
    close(outcome(method, as_if_long(model), example), outcome(method, model, example))


@tiny.needs_bridge
@pytest.mark.filterwarnings("ignore:.*rule for MLPs was left out")
@pytest.mark.parametrize("name", tiny.DECODERS + tiny.MORE_DECODERS)
def test_every_family_gives_what_transformers_gives(name, few_queries):
    weights, model = tiny.pair(name)
    assert ("fused attention" in model.shortcuts.missing) == (name in NEVER_FUSED)
    long, example = as_if_large(as_if_long(model)), tiny.example(model)
    with torch.no_grad():
        close(long.logits(example), weights(example.tokens[None]).logits[0])
    assert long.generate(example, 5).targets == model.generate(example, 5).targets
    for method in (ma.GradELLM.recommended(), ma.GIM(), ma.Attention(), ma.Occlusion()):
        close(outcome(method, long, example), outcome(method, model, example))


@pytest.mark.parametrize("method", GO_BACK, ids=describe)
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_checkpoints_change_no_gradient_and_keep_the_edits(name, method):
    calls = []

    def halved(z):
        calls.append(z)
        return z / 2

    edits = ma.Site("z", layers=1, heads=1).edit(halved, pointwise=True)
    model = tiny.model(name).under(edits, ma.steer(ma.Site("resid_mid", 0), torch.ones(32) / 9))
    example = tiny.example(model)
    calls.clear()
    expected, usual = method.grid(model, example, "mlp_out").scores, len(calls)
    close(method.grid(as_if_large(model), example, "mlp_out").scores, expected)
    assert len(calls) > 2 * usual
    close(method(as_if_large(model), example).scores, method(model, example).scores)


def test_a_trained_edit_gets_its_gradient_through_checkpoints(llama):
    def gradient(model):
        vector = torch.ones(32, requires_grad=True)
        steered = model.under(ma.steer(ma.Site("resid_mid", layers=1), vector))
        steered.score(tiny.example(model), grad=True).backward()
        return vector.grad

    close(gradient(as_if_large(as_if_long(llama))), gradient(llama))
    assert all(weight.grad is None for weight in llama.weights)


def test_a_batch_of_unequal_texts_reads_its_own_rows_of_attention(llama):
    examples = [tiny.example(llama, prompt) for prompt in ("a dull film", "one two three four B A")]
    view = as_if_long(llama)
    view.batch_size = 2
    for found, example in zip(ma.attribute(view, ma.Attention(), examples), examples, strict=True):
        patterns = llama.read(example, "pattern")
        close(found.scores, patterns[:, example.read_positions].mean(dim=(0, 2)))


class Largest(TorchDispatchMode):
    """Counts the tensors with an entry for each pair of the long text's tokens."""

    def __init__(self):
        super().__init__()
        self.squares = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.ndim >= 2:
            is_square = min(result.shape[-2:]) >= LONG - 8
            self.squares += is_square and result.untyped_storage().nbytes() >= (LONG - 8) ** 2
        return result


@functools.cache
def long_text(name):
    model = tiny.wrap(tiny.plain(name, max_position_embeddings=2 * LONG), name)
    sentences = " The sky is blue and the grass is green." * LONG
    ids = model.hooked.tokenizer(sentences)["input_ids"][:LONG]
    return model, model.example(ids, " cat dog. Yes")


THIRDS = {f"part {n}": range(1 + 190 * n, 190 * (n + 1)) for n in range(3)}
LINEAR = {
    "score": lambda model, example: model.score(example),
    "generate": lambda model, example: model.generate(example, 2),
    "explain": lambda model, example: ma.explain(model, example.without_target(), max_tokens=1),
    "cage": lambda model, example: ma.cage(model, example, units=THIRDS),
    "deletion": lambda model, example: ma.token_game(model, example, THIRDS, baseline="delete")(
        ~torch.eye(3, dtype=torch.bool)
    ),
    **{describe(method): method for method in GO_BACK},
    **{describe(m): m for m in (ma.Attention(), ma.DeepLIFT(), ma.AttentionXIG(steps=2))},
}


@tiny.needs_bridge
@pytest.mark.filterwarnings("ignore::mechattr.support.errors.MechattrWarning")
@pytest.mark.parametrize("work", LINEAR)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.slow
def test_by_default_a_long_text_makes_nothing_square(name, work):
    with Largest() as seen:
        LINEAR[work](*long_text(name))
    assert not seen.squares


@tiny.needs_bridge
def test_an_edit_of_a_pattern_is_eager_in_its_own_layer_alone():
    model, example = long_text("llama")
    plain, counts = copy.copy(model), []
    plain.long_from = 2 * LONG
    for layers in ([1], [0, 1]):
        edit = ma.ablate(ma.Site("pattern", layers=layers, heads=0))
        with Largest() as seen:
            found = model.under(edit).score(example)
        close(found, plain.under(edit).score(example))
        counts.append(seen.squares)
    assert 0 < counts[0] == counts[1] / 2


def test_what_must_be_quadratic_is_refused_before_it_runs(monkeypatch):
    model, example = long_text("llama")
    assert model.shortcuts.available  # The trials are done.
    little = types.SimpleNamespace(available=10**6)
    monkeypatch.setattr(long_texts.psutil, "virtual_memory", lambda: little)
    before = model.usage.forward
    for work in (lambda: ma.Rollout()(model, example), lambda: model.read(example, "pattern")):
        with pytest.raises(ma.MechattrError, match=r"square of the text.* 60\d tokens"):
            work()
    hooked = model.hooked.hooks(fwd_hooks=[(contract.HOOK, lambda z, hook: z)])
    with hooked, pytest.raises(ma.MechattrError, match="not fused here, as hooks were added"):
        model.gradients(example, "embed")
    assert model.usage.forward == before


def test_deletions_start_from_the_whole_examples_prefix(llama):
    example = llama.example("one two three four five six cat dog B A", " is green .")
    weights, masks = tiny.pair("llama")[0], ~torch.eye(10, dtype=torch.bool)
    model = ma.Model(llama.hooked, batch_size=1)
    game = ma.token_game(model, example.reading("logit"), baseline="delete")
    found = game(masks)
    for mask, values in zip(masks, found, strict=True):
        kept = ~torch.isin(game.units.owners, game.columns[~mask])
        logits = weights(example.tokens[kept][None]).logits[0, -4:-1]
        close(values, logits[range(3), list(example.targets)].detach())
    assert model.usage.tokens < 0.75 * len(masks) * (len(example.tokens) - 2)
