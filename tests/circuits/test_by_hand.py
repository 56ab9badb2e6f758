import dataclasses
import itertools

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny
from tests.circuits import slow
from tests.circuits.helpers import CLOSE


def test_direct_effects_sum_to_the_logit_difference(decoder):
    reference, model = slow.of(decoder)
    examples = slow.examples(model)
    whole = ma.direct_effects(model, examples)
    assert_close(whole.each.sum(dim=1), model.score(examples), **CLOSE)
    heads = ma.direct_effects(model, examples, ma.Site("z"))
    assert_close(heads.at(layer=1, head=2).each, whole.at(site="a1.h2").each)
    assert_close(ma.direct_effects(model, examples, "mlp_out").each[:, 2], whole.at(site="m2").each)
    if decoder == "gemma2":  # Its soft cap is checked by the sum.
        return
    prompt, _, (target,), (foil,) = slow.PAIRS[0]
    streams = []
    with reference.final.register_forward_pre_hook(lambda _, x: streams.append(x[0][0, -1])):
        _, outputs = reference.run(prompt)
    has_bias = isinstance(reference.final, torch.nn.LayerNorm)
    scale = (streams[0].var(correction=0) if has_bias else streams[0].square().mean()).rsqrt()
    w_u = reference.weights.get_output_embeddings().weight
    for name, written in outputs.items():
        x = written[0, -1] - (written[0, -1].mean() if has_bias else 0)
        expected = (x * scale * reference.final.weight) @ (w_u[target] - w_u[foil])
        assert_close(whole.at(site=name).each[0], expected.detach(), atol=1e-4, rtol=1e-3)


def test_direct_effects_under_edits():
    _, plain = slow.of("gpt2")
    edits = ma.ablate(ma.Site("z", 1, 0)) + ma.steer(ma.Site("resid_pre", 2), torch.arange(32) / 9)
    model, examples = plain.under(edits), slow.examples(plain)
    whole = ma.direct_effects(model, examples)
    assert_close(whole.each.sum(dim=1), model.score(examples))
    assert whole.at(site="a1.h0").scores == 0
    assert whole.at(site="edits").each.abs().min() > 0.01
    ablated = ma.direct_effects(plain.under(ma.ablate(ma.Site("z", 1, 0))), examples)
    assert ablated.at(site="edits").each.abs().max() < 1e-10
    assert all(isinstance(site, ma.Site) for site in whole.top(16))


def test_direct_effects_refuse_what_does_not_add(gpt2):
    example = slow.examples(gpt2)[0]
    logit = ma.direct_effects(gpt2, example, "z").scores
    assert_close(ma.direct_effects(gpt2, example.reading("log_prob"), "z").scores, logit)
    with pytest.raises(ma.MechattrError, match="not to the probability"):
        ma.direct_effects(gpt2, example.reading("probability"), "z")
    with pytest.raises(ma.MechattrError, match="not written to the stream"):
        ma.direct_effects(gpt2, example, "q")
    with pytest.raises(ma.MechattrError, match="not at a position that is read"):
        ma.direct_effects(gpt2, example, ma.Site("z", positions=0))


def test_path_patching_patches_a_set_of_edges(decoder):
    reference, model = slow.of(decoder)
    receivers = [ma.Site("k", 1, 1), ma.Site("q", 2, [0, 3]), ma.Site("pre", 1), "logits"]
    ends = ["a1.h1<k>", "a2.h0<q>", "a2.h3<q>", "m1", "logits"]
    examples = slow.examples(model)
    heads = ma.path_patching(model, examples, senders=ma.Site("z"), receivers=receivers)
    others = ma.path_patching(model, examples, [ma.Site("embed"), ma.Site("mlp_out")], receivers)
    found = {"input": others.each[:, 0], "m1": others.at(site="m1").each}
    found |= {f"a{layer}.h2": heads.each[:, layer, 2] for layer in range(3)}
    for source, own in found.items():
        edges = {(source, end) for end in ends}
        expected = torch.stack([reference.drop(pair, edges) for pair in slow.PAIRS])
        assert_close(own, expected, **CLOSE)


def test_path_patching_by_position_and_span():
    reference, model = slow.of("gpt2")
    prompt, other, target, foil = pair = slow.PAIRS[0]
    spans = {"first": range(2, 3), "second": range(4, 6)}
    example = model.example(prompt, target, foil=foil, counterfactual=other, spans=spans)
    sender, receiver = ma.Site("z", 0, 1), ma.Site("v", 1, 2)

    def expected(positions):
        mask = 1 - torch.isin(torch.arange(8), torch.tensor(positions)).double()[:, None]
        patched = reference.score(pair, lambda *e: mask if e == ("a0.h1", "a1.h2<v>") else 1)
        return float(model.score(example) - patched.detach())

    by_position = ma.path_patching(model, example, sender, receiver, axes=["pos"])
    assert by_position.scores[0].tolist() == pytest.approx([expected([at]) for at in range(7)])
    by_span = ma.path_patching(model, example, sender, receiver, axes="span")
    assert by_span.scores[0].tolist() == pytest.approx([expected([2]), expected([4, 5])])
    narrowed = ma.path_patching(model, example, sender, ma.Site("v", 1, 2, "second"))
    assert float(narrowed.scores) == pytest.approx(expected([4, 5]))
    late = ma.path_patching(model, example, "z", receiver)
    assert late.scores[0].all()
    assert not late.scores[1:].any()
    for senders, receivers, message in [
        (ma.Site("z", 2), receiver, "No sender comes before"),
        (ma.Site("z", positions=2), ma.Site("q", 2, positions=-1), "share no position"),
        ("q", receiver, "not written to the stream"),
        ("z", "resid_pre", "reads no edges"),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            ma.path_patching(model, example, senders, receivers)


def test_restoring_patches_the_counterfactual_from_the_prompt():
    reference, model = slow.of("llama")
    examples, (prompt, other, target, foil) = slow.examples(model), slow.PAIRS[0]
    backwards = model.example(other, target, foil=foil)
    assert_close(model.score(examples[0].counterfactual), model.score(backwards))
    head = ma.Site("z", 1, 2)
    rise = model.under(ma.patch(head, model.record(prompt, head))).score(backwards)
    rise -= model.score(backwards)
    exact = ma.activation_patching(model, examples, "z", restore=True)
    assert_close(exact.each[0, 1, 2], rise, **CLOSE)
    gap = model.read(examples[0], head) - model.read(backwards, head)
    slope = (gap * model.gradients(backwards, head)).sum()
    assert_close(ma.attribution_patching(model, examples, "z", restore=True).each[0, 1, 2], slope)
    rise = -reference.drop((other, prompt, target, foil), {("a1.h2", "logits")})
    assert_close(ma.path_patching(model, examples, restore=True).each[0, 1, 2], rise, **CLOSE)
    edge = ma.EdgePatching(edges=["a1.h2->logits"], restore=True)(model, examples[0])
    assert edge["a1.h2->logits"] == pytest.approx(float(rise), abs=2e-5)


def test_restoring_everything_recovers_the_whole_kl(gpt2):
    example = gpt2.example([40, 41, 42], [60, 61], counterfactual=[43, 41, 42], readout="kl")
    lost, restored = (
        ma.activation_patching(gpt2, example, "embed", axes="layer", restore=restore).scores
        for restore in (False, True)
    )
    assert lost > 0.01
    assert_close(restored, lost)


def test_a_counterfactual_is_asked_its_examples_question(gpt2, bert):
    example = gpt2.example("The sky is", " blue", foil=" green", counterfactual="The grass is")
    typed = gpt2.example("The grass is", " blue", foil=" green", readout="probability")
    asked = example.reading("probability")
    assert_close(gpt2.score(asked.counterfactual), gpt2.score(typed))
    assert_close(gpt2.log_probs(asked.counterfactual), gpt2.log_probs(typed))
    assert_close(gpt2.score(example.counterfactual.reading("probability")), gpt2.score(typed))
    assert not asked.counterfactual.targets
    assert gpt2.score(gpt2.example(asked.counterfactual, [60, 61], foil=[62, 63])).isfinite()
    for name in ("text", "offsets", "labels", "prompt"):
        assert getattr(asked.swapped(), name) == getattr(typed, name)
        assert getattr(asked.swapped().swapped(), name) == getattr(example, name)
    with pytest.raises(ma.MechattrError, match="example.swapped"):
        ma.Saliency()(gpt2, example.counterfactual)
    review = bert.example("a dull film", "negative", counterfactual="a good good movie")
    typed = bert.example("a good good movie", "negative")
    assert_close(bert.score(review.counterfactual), bert.score(typed))


def spanned(model):
    """Of unequal lengths, within each pair too."""
    rows = [
        ([40, 41, 42, 43], [40, 50, 42, 43], 1, 1),
        ([44, 45, 46, 47, 48, 49], [44, 45, 51, 52, 48, 49], 2, 2),
    ]
    return [
        model.example(
            prompt,
            [60],
            foil=[61],
            counterfactual=other,
            spans={"name": range(at, at + size), "end": range(len(prompt) - 1, len(prompt))},
        )
        for prompt, other, at, size in rows
    ]


def test_an_axis_of_spans(gpt2):
    examples = spanned(gpt2)
    for sweep in (ma.activation_patching, ma.attribution_patching):
        grid = sweep(gpt2, examples, "z", axes=["layer", "head", "span"])
        assert grid.axes["span"] == ["name", "end"]
        for span in grid.axes["span"]:
            alone = sweep(gpt2, examples, ma.Site("z", positions=span))
            assert_close(grid.at(span=span).each, alone.each, **CLOSE)
        assert grid.top(1)[0].positions in ("name", "end")
    for given, message in [
        (slow.examples(gpt2), "made with spans"),
        ([*examples, slow.examples(gpt2)[0]], "has no span 'end'"),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            ma.activation_patching(gpt2, given, "z", axes=["span"])


def test_means_by_position(gpt2):
    prompts = [[40, 41, 42], [43, 44, 45], [46, 47, 48, 49], [50, 51, 52, 53]]
    references = [gpt2.example(prompt, [60], foil=[61]) for prompt in prompts]
    site, fill = ma.Site("z", 0, [3, 1]), ma.mean(gpt2, references, by_position=True)
    view = gpt2.under(ma.ablate(site, fill))
    for pair in (references[:2], references[2:]):
        assert_close(view.read(pair[0], site), gpt2.read(pair, site).mean(dim=0))
    assert_close(view.score(references), torch.stack([view.score(one) for one in references]))
    last = ma.Site("z", 0, positions=[-2, -1])
    filled = gpt2.under(ma.ablate(last, fill)).read(references[0], last)
    assert_close(filled, gpt2.read(references, last).mean(dim=0))
    for prompt, target in (([40, 41], [60]), ([40, 41, 42], [60, 61, 62])):
        with pytest.raises(ma.MechattrError, match=r"the mean's have \[3, 4\]"):
            view.score(gpt2.example(prompt, target))


def test_means_by_span(gpt2):
    examples, site = spanned(gpt2), ma.Site("mlp_out", 0)
    short, long = (gpt2.read(example, site)[0] for example in examples)
    view = gpt2.under(ma.ablate(site, ma.mean(gpt2, examples, by_span=True)))
    stretches = [(short[:1], long[:2]), (short[1:2], long[2:4]), (short[2:3], long[4:5])]
    means = torch.stack([torch.cat(both).mean(dim=0) for both in stretches])
    assert_close(view.read(examples[1], site)[0, :5], means[[0, 0, 1, 1, 2]])
    overlapping = dataclasses.replace(examples[0], spans={"a": (0, 2), "b": (1, 3)})
    for given, message in ((overlapping, "overlap"), (slow.examples(gpt2)[0], "has no spans")):
        with pytest.raises(ma.MechattrError, match=message):
            view.score(given)


def test_all_but_spares_heads_at_their_positions(llama):
    examples = spanned(llama)
    kept = [ma.Site("z", 0, 1), ma.Site("z", [1, 2], 3, "name"), ma.Site("z", 2, 0, -1)]
    mean = ma.mean(llama, examples, by_position=True)
    for edit in (ma.ablate, ma.patch, lambda sites: ma.ablate(sites, mean)):
        found = llama.under(edit(ma.all_but(kept))).score(examples)
        for example, own in zip(examples, found, strict=True):
            n, name = example.n_prompt, range(*example.spans["name"])
            spared = {(0, 1, at) for at in range(n)} | {(2, 0, n - 1)}
            spared |= {(layer, 3, at) for layer in (1, 2) for at in name}
            cells = itertools.product(range(tiny.LAYERS), range(tiny.HEADS), range(n))
            others = [ma.Site("z", *cell) for cell in cells if cell not in spared]
            if edit not in (ma.ablate, ma.patch):
                edit_here = ma.ablate(others, ma.mean(llama, [example], by_position=True))
            else:
                edit_here = edit(others)
            assert_close(own, llama.under(edit_here).score(example), **CLOSE)
    mixed = llama.under(ma.ablate(ma.all_but([ma.Site("mlp_out", 1), "z"])))
    expected = llama.under(ma.ablate(ma.Site("mlp_out", [0, 2]))).score(examples)
    assert_close(mixed.score(examples), expected)
    with pytest.raises(ma.MechattrError, match="no layer 7"):
        llama.under(ma.ablate(ma.all_but(ma.Site("z", 7))))
    for call in (llama.read, lambda *given: ma.activation_patching(llama, *given)):
        with pytest.raises(ma.MechattrError, match="all_but is for edits"):
            call(examples[0], ma.all_but(kept))
