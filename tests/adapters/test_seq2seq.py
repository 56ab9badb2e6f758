"""Encoder-decoders, against plain `transformers` with its two sequences."""

import copy

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.core.edits import Reach
from tests import contract, tiny

pytestmark = contract.EXPECTED_DOUBTS
LOOSE = {"atol": 2e-4, "rtol": 1e-3}
SOURCE, ANSWER = "The sky is blue and the grass", "is green now"
ONE_STACK = (ma.Rollout, ma.ValueZeroing, ma.AttentionXIG, ma.AT2)


@pytest.fixture(params=tiny.SEQ2SEQ)
def name(request):
    return request.param


def plain_run(name, example, embeddings=None, **options):
    """The output, and each target's logit. `embeddings` stand for the example's tokens."""
    weights, model = tiny.pair(name)
    start, n = model.processor.start, example.n_prompt
    embed = weights.get_encoder().embed_tokens
    x = embed(example.tokens) if embeddings is None else embeddings
    answer = torch.cat([embed(torch.tensor(start)), x[n:-1]])
    scale = getattr(weights.get_encoder(), "embed_scale", 1)
    decoder_scale = scale if name == "marian" and not _scales_given_embeddings(weights) else 1
    output = weights(
        inputs_embeds=x[None, :n] * scale,
        decoder_inputs_embeds=answer[None] * decoder_scale,
        **options,
    )
    logits = output.logits[0, len(start) - 1 :]
    return output, logits[range(len(logits)), list(example.targets)]


def _scales_given_embeddings(weights):
    decoder, ids = weights.get_decoder(), torch.tensor([[5]])
    return decoder(ids)[0].allclose(decoder(inputs_embeds=decoder.embed_tokens(ids))[0])


def test_an_example_is_the_source_and_then_the_labels(name):
    (weights, model), words = tiny.pair(name), tiny.tokenizer_of(name)
    example = model.example(SOURCE, ANSWER, spans={"noun": "grass"})
    source, labels = words(SOURCE)["input_ids"], words(text_target=ANSWER)["input_ids"]
    answer = labels[name == "bart" : -1]
    assert (example.tokens.tolist(), example.n_prompt) == (source + answer, len(source))
    assert (example.prompt, example.output) == (SOURCE, ANSWER)
    assert "".join(example.labels[slice(*example.spans["noun"])]).strip() == "grass"
    logits = weights(torch.tensor([source]), labels=torch.tensor([labels])).logits[0]
    expected = logits.log_softmax(-1)[range(len(labels)), labels][name == "bart" : -1]
    assert_close(model.log_probs(example), expected, **LOOSE)


def test_methods_equal_their_definitions(name):
    model = tiny.model(name)
    example = model.example(SOURCE, ANSWER, readout="logit")
    n, x = example.n_prompt, model.embed(example).requires_grad_()
    output, clean = plain_run(name, example, x, output_attentions=True)
    gradients = torch.stack([torch.autograd.grad(one, x, retain_graph=True)[0] for one in clean])
    assert_close(ma.InputXGradient()(model, example).scores, (gradients * x).sum(-1), **LOOSE)
    occluded = plain_run(name, example, x.index_fill(0, torch.tensor(2), 0))[1]
    assert_close(
        ma.Occlusion(baseline="zero")(model, example).scores[:, 2], clean - occluded, **LOOSE
    )
    paid = torch.cat(output.cross_attentions).mean(dim=(0, 1))[-len(clean) :]
    scores = ma.Attention()(model, example).scores
    assert_close(scores[:, :n], paid, **LOOSE)
    assert not scores[:, n:].any()
    assert ma.DeepLIFT()(model, example).checks["relative_gap"] < 1e-2


def test_grad_ellm_reads_the_cross_attention():
    weights, model = tiny.pair("t5")
    example, seen = model.example(SOURCE, ANSWER, readout="logit"), {}
    cross = weights.decoder.block[-1].layer[1].EncDecAttention
    with (
        cross.v.register_forward_hook(lambda _, __, v: seen.update(v=v[0])),
        cross.o.register_forward_pre_hook(lambda _, z: seen.update(z=z[0])),
    ):
        output, values = plain_run("t5", example, output_attentions=True)
    own = [
        torch.autograd.grad(x, seen["z"], retain_graph=True)[0][0, t] for t, x in enumerate(values)
    ]
    w, v = (x.unflatten(-1, (tiny.HEADS, -1)) for x in (torch.stack(own), seen["v"]))
    expected = torch.einsum("thd,phd,htp->tp", w, v, output.cross_attentions[-1][0].sqrt()).relu()
    scores = ma.GradELLM(layers=1, similarity="attention")(model, example).scores
    assert_close(scores[:, : example.n_prompt], expected, **LOOSE)


@pytest.mark.filterwarnings("ignore:.*(undefined|fit is poor)")
@pytest.mark.filterwarnings("ignore:.*cut off at max_tokens")
def test_every_method_and_metric_works_with_and_without_shortcuts_or_is_refused(name):
    model = tiny.model(name)
    example, slow = (
        model.example("The sky is blue", "is green", gold=["blue"]),
        model.reaching(Reach.BATCH),
    )
    example = model.generate(example, 2)  # RISE is defined where the output needs the prompt.
    things = contract.METHODS + contract.METRICS + contract.JUDGES[:-1]
    for thing in [*things, ma.GradELLM(depth=1), ma.GradELLM(depth=1, loosen=False)]:
        if isinstance(thing, ONE_STACK):
            with pytest.raises(ma.MechattrError, match="is an encoder-decoder"):
                thing(model, example)
        elif thing in things:
            contract.close(*(contract.outcome(thing, view, example) for view in (model, slow)))
        else:
            contract.close(thing(model, example).scores, thing(slow, example).scores)


@pytest.mark.filterwarnings("ignore:.*all scores are zero")
def test_sources_and_answers_of_all_lengths_share_a_batch(name):
    model = tiny.model(name)
    examples = [
        model.example(SOURCE, "green", foil="a dull film"),
        model.example("a cat", "one two three four five"),
        model.example("good food", "is green"),
    ]
    edited = model.under(
        ma.ablate([ma.Site("z", 0, 1, 1), ma.Site("cross_pattern", -1, 0), ma.Site("attn_scores")])
    )
    for view in (model, edited):
        assert_close(view.score(examples), torch.stack(list(map(view.score, examples))), **LOOSE)
        for method in (ma.AttnLRP(), ma.GradELLM.recommended()):
            for example, one in zip(examples, ma.attribute(view, method, examples), strict=True):
                contract.close(one.scores, method(view, example).scores)


def test_generation_is_that_of_transformers_with_or_without_an_edit(name):
    weights, model = tiny.pair(name)
    idle = model.under(ma.steer(ma.Site("resid_pre", 1), torch.zeros(tiny.WIDTH)))
    for view in (model, idle):
        for example in view.generate([SOURCE, "a cat", "a dog"], 6):
            ids, n_start = example.tokens[None, : example.n_prompt], len(model.processor.start)
            theirs = weights.generate(ids, max_new_tokens=5 + n_start, forced_eos_token_id=None)
            assert list(example.targets) == theirs[0, n_start:].tolist()


def test_patching_the_encoders_output_gives_the_counterfactuals_answer(name):
    model = tiny.model(name)
    example = model.example("one two three", ANSWER, counterfactual="two one three")
    other = example.swapped()
    assert example.n_prompt == other.n_prompt
    patched = model.under(ma.patch(ma.Site("resid_post", tiny.LAYERS - 1)))
    assert_close(patched.score(example), model.score(other), **LOOSE)
    grid = ma.activation_patching(model, example, "cross_z")
    assert list(grid.axes["layer"]) == [3, 4]
    by_hand = model.score(example) - model.under(ma.patch(ma.Site("cross_z", 4, 2))).score(example)
    assert_close(grid.scores[1, 2], by_hand, **LOOSE)


def test_a_site_in_the_encoder_depends_on_later_tokens_too(tmp_path):
    model = tiny.model("t5")
    example = model.example(SOURCE, [9], readout=ma.Site("resid_post", 1, positions=1, features=3))
    ma.Occlusion()(model, example).save(tmp_path / "a.json")
    assert ma.Attribution.load(tmp_path / "a.json").scores[0, 2 : example.n_prompt - 1].all()
    assert_close(model.score(example), model.read(example, example.readout).sum())


def test_what_has_no_meaning_here_is_refused():
    model = tiny.model("t5")
    example = model.example(SOURCE, ANSWER, counterfactual=SOURCE.replace("sky", "cat"))
    for message, attempt in [
        ("the encoder's", lambda: model.sweep(example, [ma.ablate(ma.Site("z", -1, positions=1))])),
        ("the encoder's", lambda: model.sweep(example, [ma.ablate(ma.Site("z", 0, 0, "target"))])),
        ("the encoder's", lambda: model.score(example.reading(ma.Site("post", 0)))),
        ("only in layers \\[3, 4\\]", lambda: model.read(example, ma.Site("cross_z", 0))),
        ("no 'cross_z' site", lambda: tiny.model("gpt2").read("a cat", "cross_z")),
        ("encoder-decoder", lambda: ma.logit_lens(model, SOURCE)),
        ("encoder-decoder", lambda: ma.patchscope(model, SOURCE, layer=0)),
        ("no edges", lambda: ma.EAP()(model, [example])),
        ("another model", lambda: tiny.model("mistral").score(example)),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            attempt()


def test_each_stack_has_a_context_of_its_own():
    model, long = tiny.model("bart"), [0, *range(9, 70), 2]
    assert model.score(model.example(long, long[1:])).isfinite()
    with pytest.raises(ma.MechattrError, match="context holds 64"):
        model.example(long[:5], long + long)


@pytest.mark.filterwarnings("ignore:.*unrelated answers")
def test_the_verdict_citations_and_a_run(tmp_path):
    model = tiny.model("t5")
    assert len(ma.explain(model, SOURCE, ANSWER).verdict) == 3
    documents = ["The sky is blue .", "The grass is green ."]
    frame = ma.cite(model, "Name a fruit.", documents, "green").frame(tested=True)
    whole, without = (
        model.log_probs(model.example(f"{text}\n\nName a fruit.", "green")).sum()
        for text in ("\n\n".join(documents), documents[0] + "\n\n")
    )
    assert frame.set_index("document")["drop"][1] == pytest.approx(float(whole - without), abs=1e-3)
    (tmp_path / "rows.csv").write_text("text,target\na dull film,good\none two,three\n")
    run = ma.run(model, tmp_path / "rows.csv", task=ma.Task(target="{target}"), out=tmp_path / "a")
    assert (run.failures().empty, run.frame()["row"].nunique()) == (True, 2)


def test_pieces_are_matched_to_a_text_that_the_tokenizer_normalises():
    example = tiny.model("marian").example("The  ﬁlm… is Paris ☃ now", [9], spans={"at": "Paris"})
    words = ma.Uniform()(tiny.model("marian"), example).by(ma.words).labels
    assert words[:7] == ["The", "ﬁlm", "…", "is", "Paris", "☃", "now"]
    assert "".join(example.labels[slice(*example.spans["at"])]) == " Paris"


def test_a_token_that_is_only_a_space_begins_the_next_word():
    model = tiny.model("t5")
    example = model.example("a cat", "is zzz")
    assert example.target_labels[:2] == ("is", " ")
    assert ma.Uniform()(model, example).by(ma.words).rows.cuts[:2] == (0, 1)


@pytest.mark.parametrize("family", tiny.MORE_CLASSIFIERS)
def test_more_classifiers_keep_the_contract(family):
    weights, model = tiny.pair(family)
    example, slow = tiny.sensitive_example(model), model.reaching(Reach.BATCH)
    for thing in contract.METHODS + contract.METRICS:
        if not isinstance(thing, ma.CAGE | ma.RISE):
            contract.close(*(contract.outcome(thing, view, example) for view in (model, slow)))
    examples = [model.example(text, 1, readout="logit") for text in (SOURCE * 4, "a cat")]
    expected = [weights(one.tokens[None]).logits[0, 1] for one in examples]
    assert_close(model.score(examples), torch.stack(expected), **LOOSE)


def test_a_classifier_that_averages_its_positions():
    weights = tiny.plain("modernbert", classifier_pooling="mean")
    model = tiny.wrap(copy.deepcopy(weights), "modernbert")
    assert ma.check(model, weights).passed
    with pytest.raises(ma.MechattrError, match="averages all of them"):
        ma.GradELLM()(model, tiny.example(model))
