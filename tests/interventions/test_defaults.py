"""What an edit does when nothing more is said of it."""

import sys

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny

LOOSE = {"atol": 1e-4, "rtol": 1e-4}
STREAM = ma.Site("resid_post", 1)
SCORES, PATTERN = ma.Site("attn_scores"), ma.Site("pattern")


def test_a_mean_is_by_position_and_pools_only_if_asked(llama):
    examples = [llama.example(text, " is") for text in (" a cat", " one dog", " the film")]
    site, longer = ma.Site("mlp_out", 1), llama.example(" one two three", " is")
    values = llama.read(examples, site)

    def filled(given, **options):
        return llama.under(ma.ablate(site, ma.mean(llama, given, **options))).read(
            examples[0], site
        )

    assert_close(filled(examples), values.mean(dim=0), **LOOSE)
    assert_close(filled([*examples, longer], by_position=True), values.mean(dim=0), **LOOSE)
    assert_close(filled(examples, by_position=False)[0, 1], values.mean(dim=(0, 1, 2)), **LOOSE)
    with pytest.raises(ma.MechattrError, match=r"one length.*\[3, 4\] positions"):
        filled([*examples, longer])
    last = site.narrowed(positions=-1)
    found = llama.under(ma.ablate(last, ma.mean(llama, [examples[1], longer]))).read(longer, last)
    assert_close(found, llama.read([examples[1], longer], last).mean(dim=0), **LOOSE)


def test_a_patch_and_a_sweep_take_the_same_source_and_pass_no_gradient(llama):
    view = llama.under(ma.steer(ma.Site("resid_post", 0), torch.linspace(-1, 1, tiny.WIDTH)))
    example, head = view.example(" a cat", " is", counterfactual=" a dog"), ma.Site("z", 1, 2)
    drop = view.score(example) - view.under(ma.patch(head)).score(example)
    assert_close(ma.activation_patching(view, example, head).scores.sum(), drop, **LOOSE)
    assert not view.under(ma.patch(head)).gradients(example, head).any()


@pytest.mark.parametrize(
    "edit",
    [
        ma.ablate(SCORES),
        ma.ablate(ma.all_but(ma.Site("attn_scores", 1, 0))),
        SCORES.edit(torch.zeros_like, pointwise=True),
        PATTERN.edit(lambda p: torch.ones_like(p) / p.shape[-1], pointwise=True),
        PATTERN.edit(lambda p: (p + 0.1) / (p + 0.1).sum(-1, keepdim=True), pointwise=True),
    ],
)
def test_an_edit_of_attention_lets_in_no_padding_and_no_later_token(family, edit):
    model = tiny.model(family).under(edit)
    short, long = tiny.example(model, "a dull film"), tiny.example(model)
    assert_close(model.score([short, long])[0], model.score(short), **LOOSE)
    assert_close(model.read(short, PATTERN).sum(dim=-1).mean(), torch.tensor(1.0), **LOOSE)
    if model.is_causal:
        assert_close(model.logits(short.tokens[:3]), model.logits(short)[:3], **LOOSE)


def leaning():
    a, b = torch.randn(2, tiny.WIDTH, generator=torch.Generator().manual_seed(0))
    return ma.Direction(STREAM, a), ma.Direction(STREAM, a + b)


def test_directions_that_lean_on_each_other_are_set_together(llama):
    (a, b), text = leaning(), "a dull film"

    def read(edit):
        return torch.stack([llama.under(edit).read(text, one).flatten() for one in (a, b)])

    everywhere = a.at("resid_post")
    for edit in (ma.ablate([a, b]), ma.ablate([b, everywhere]), ma.ablate(b) + ma.ablate(a)):
        assert read(edit).abs().max() < 1e-4
    assert_close(read(ma.clamp(a, 2) + ma.clamp(b, -3))[:, 1], torch.tensor([2.0, -3.0]), **LOOSE)
    assert_close(read(ma.clamp(a, 2) + ma.clamp(a.at(STREAM), 5))[0, 1], torch.tensor(5.0), **LOOSE)
    # Where only one of them acts, the other is free.
    partly = read(ma.ablate([a, b.at(STREAM.narrowed(positions=2))]))
    assert_close(partly[:, 1], read(ma.ablate(a))[:, 1], **LOOSE)
    both = sum(one.vector / one.vector.norm() for one in (a, b))
    assert_close(read(ma.steer([a, b], 1)), read(ma.steer(STREAM, both)), **LOOSE)


@pytest.mark.parametrize("scale", [1e20, 1e-30])
def test_a_direction_of_any_length_reads_the_same(llama, scale):
    a, _ = leaning()
    scaled = ma.Direction(STREAM, a.vector * scale)
    assert_close(llama.read("a cat", scaled), llama.read("a cat", a), **LOOSE)


def test_copies_are_no_evidence(llama):
    texts = [
        f"a{noun}{adjective}"
        for noun in (" cat", " dog")
        for adjective in " up| hot| good| dull| down| blue| cold".split("|")
    ]
    labels = [0, 1, 1, 0, 1, 0, 0, 1, 0, 0, 1, 1, 0, 1]
    with pytest.warns(ma.MechattrWarning, match="cannot be told from chance"):
        once, often = (ma.probe(llama, texts * n, labels * n, STREAM) for n in (1, 20))
    assert once.frame().equals(often.frame())
    pair = llama.example(" a cat", " is", foil=" up", counterfactual=" a dog")
    found = ma.faithfulness(llama, ma.EAP()(llama, pair).top(40), [pair] * 10)
    assert torch.tensor([found.low, found.high]).isnan().all()
    assert "low" not in ma.activation_patching(llama, [pair] * 10, "z").frame()


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_an_interrupt_at_any_line_leaves_the_model_as_it_was(name):
    model = tiny.wrap(tiny.plain(name), name)
    model.hooked.train()
    view, example = (
        model.under(ma.ablate(ma.Site("resid_mid", 1, positions=1))),
        tiny.example(model),
    )

    def state():
        modules = model.adapter.modules
        hooks = [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in modules]
        attributes = [(m.training, "forward" in vars(m), "has_hooks" in vars(m)) for m in modules]
        return hooks, attributes, [weight.requires_grad for weight in model.weights]

    def run_until(stop):
        """Gives the number of lines that ran in the files which change the model."""
        count = 0

        def trace(frame, event, _):
            nonlocal count
            if not frame.f_code.co_filename.endswith(("undo.py", "passes.py", "gradients.py")):
                return None
            count += 1
            if count == stop:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            view.gradients(example, "embed")
        except KeyboardInterrupt:
            assert state() == before  # While the traceback still holds its frames.
        finally:
            sys.settrace(None)
        return count

    view.gradients(example, "embed")
    before, lines = state(), run_until(0)
    for stop in [*range(1, lines, max(1, lines // 40)), *range(lines - 30, lines)]:
        run_until(stop)
    assert state() == before
    assert torch.is_grad_enabled()
