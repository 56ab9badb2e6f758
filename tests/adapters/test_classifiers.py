"""Sentence pairs, multi-label and regression heads, and decoders with a head."""

import functools

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.cli.main import main
from mechattr.core.edits import Reach
from mechattr.support.settings import describe
from tests import contract, tiny

FIRST, SECOND = "The sky is blue", "a dull film , good food"
LOOSE = {"atol": 1e-4, "rtol": 1e-4}
KINDS = {
    "multi-label": ("bert", {"problem_type": "multi_label_classification"}),
    "regression": ("bert", {"id2label": {0: "LABEL_0"}}),
    "reward": ("gemma2", {"classifies": True, "num_labels": 1}),
    "decoder": ("gpt2", {"classifies": True, "num_labels": 3}),
}
pytestmark = contract.EXPECTED_DOUBTS


@functools.cache
def pair(kind):
    family, changes = KINDS[kind]
    if family in tiny.DECODERS and not tiny.IS_BRIDGE:
        with pytest.raises(ma.MechattrError, match="needs TransformerLens 4"):
            tiny.wrap(tiny.plain(family, **changes), family)
        pytest.skip("TransformerLens 3.9 refuses it")
    weights = tiny.plain(family, **changes)
    return weights, tiny.wrap(weights, family)


def plain_logits(weights, family, *texts):
    return weights(**tiny.tokenizer_of(family)(*texts, return_tensors="pt")).logits[0]


def test_a_pair_is_as_in_transformers_with_a_span_for_each_sentence(classifier):
    weights, model = tiny.pair(classifier)
    inputs = tiny.tokenizer_of(classifier)(FIRST, SECOND, return_tensors="pt")
    if classifier == "distilbert":
        inputs.pop("token_type_ids", None)
    expected = weights(**inputs).logits
    example = model.example(
        FIRST, 1, pair=SECOND, counterfactual="The cat is green", readout="logit"
    )
    assert_close(model.logits(example), expected, **LOOSE)
    assert_close(model.logits(inputs["input_ids"][0]), expected, **LOOSE)
    assert_close(model.score([example, model.example("a film", 1)])[0], expected[0, 1], **LOOSE)
    by_sentence = ma.Occlusion()(model, example).by(["first", "second"])
    assert {"first", "second"} <= set(by_sentence.labels) or {FIRST, SECOND} <= set(
        by_sentence.labels
    )
    for name, text in (("first", FIRST), ("second", SECOND)):
        assert "".join(example.labels[slice(*example.spans[name])]).strip() == text
    other = model.example("The cat is green", 1, pair=SECOND, readout="logit")
    assert model.score(example.swapped()) == model.score(other)


def test_deleting_from_a_pair_keeps_its_segments(bert):
    weights, example = tiny.pair("bert")[0], bert.example(FIRST, 0, pair=SECOND, readout="logit")
    drop = ma.Occlusion(baseline="delete")(bert, example).scores[0, 2]
    without = plain_logits(weights, "bert", "The is blue", SECOND)[0]
    assert_close(drop, bert.score(example) - without, **LOOSE)


def test_a_typed_separator_warns_and_bad_pairs_are_refused(bert, llama):
    with pytest.warns(ma.MechattrWarning, match="as `pair`"):
        typed = bert.example(f"{FIRST} [SEP] {SECOND}", 0)
    assert bert.score(typed) == bert.score(bert.example(FIRST, 0, pair=SECOND))
    for model, second, message in (
        (llama, "a", "Only a classifier"),
        (bert, " ", "empty"),
        (bert, "[SEP] a", "Remove"),
    ):
        with pytest.raises(ma.MechattrError, match=message):
            model.example(FIRST, pair=second)


def test_pairs_in_commands_and_runs(tmp_path, monkeypatch, capsys):
    weights, model = pair("regression")
    monkeypatch.chdir(tmp_path)
    options = ["--model", str(tiny.saved(weights, "bert", tmp_path / "m")), "--method", "occlusion"]
    expected = ma.Occlusion()(model, model.example(FIRST, pair=SECOND))
    assert main(["explain", FIRST, "--pair", SECOND, *options, "--out", "a.json"]) == 0
    assert (
        f"value {plain_logits(weights, 'bert', FIRST, SECOND).item():.2f}"
        in capsys.readouterr().out
    )
    (tmp_path / "data.tsv").write_text(f"text\tother\n{FIRST}\t{SECOND}\n")
    run = ["run", "data.tsv", "--pair", "{other}", "--out", "r", *options, "--metrics", "deletion"]
    assert main(run) == main(run) == 0
    for found in (ma.Attribution.load("a.json"), *ma.Run("r").attributions(0).values()):
        assert_close(found.scores, expected.scores, **LOOSE)
        assert (found.example.head, found.example.segments) == ("value", expected.example.segments)
    explained = ma.explain(model, FIRST, pair=SECOND, method=ma.Occlusion(), metrics=[])
    assert_close(explained.attribution.scores, expected.scores)


def test_labels_that_stand_alone_have_sigmoids():
    weights, model = pair("multi-label")
    logits, example = plain_logits(weights, "bert", FIRST).detach(), model.example(FIRST, 2)
    p = logits.sigmoid()
    for readout, expected in {
        "probability": p[2],
        "log_prob": p[2].log(),
        "log_odds": logits[2],
    }.items():
        assert_close(model.score(example.reading(readout)), expected, **LOOSE)
    zeroed = model.under(ma.ablate(ma.Site("embed", positions=range(1, 5))))
    q = zeroed.logits(example)[0].sigmoid()
    kl = (p * (p / q).log() + (1 - p) * ((1 - p) / (1 - q)).log()).sum()
    assert_close(zeroed.score(example.reading("kl")), -kl, **LOOSE)
    attribution = ma.Random()(model, example)
    hellinger = (((p.sqrt() - q.sqrt()) ** 2 + ((1 - p).sqrt() - (1 - q).sqrt()) ** 2) / 2).sqrt()
    d0 = ma.SoftNC(distance=ma.hellinger)(model, attribution).details["d0"]
    assert d0 == pytest.approx(float(hellinger[2]), abs=1e-5)
    assert ma.Deletion()(model, attribution).curve[0] == pytest.approx(float(p[2]), abs=1e-5)
    with pytest.raises(ma.MechattrError, match="not rivals"):
        model.example(FIRST, ma.any_of([0, 1]))
    with pytest.raises(ma.MechattrError, match="another model"):
        tiny.model("bert").score(example)


def test_a_value_has_no_probability_and_is_what_metrics_follow():
    weights, model = pair("regression")
    example, value = model.example(FIRST), plain_logits(weights, "bert", FIRST).item()
    assert ma.Deletion()(model, ma.Random()(model, example)).curve[0] == pytest.approx(
        value, abs=1e-5
    )
    with pytest.raises(ma.MechattrError, match="no probability"):
        model.score(example.reading("probability"))
    assert len(ma.explain(model, FIRST).verdict) == 1


@pytest.mark.parametrize("kind", ["reward", "decoder"])
@pytest.mark.slow
def test_a_decoder_with_a_head_is_read_at_its_last_token(kind, tmp_path):
    (weights, model), family = pair(kind), KINDS[kind][0]
    chat = [
        {"role": "user", "content": "Name a fruit."},
        {"role": "assistant", "content": "good food"},
    ]
    tokenizer = tiny.tokenizer_of(family)
    judged, padded = model.example(chat, 0), model.example([9, 10, 11, 1, 1], 0)
    assert judged.tokens.tolist() == tokenizer.apply_chat_template(chat)["input_ids"]
    assert (
        "".join(t for t, own in zip(judged.labels, judged.user_text, strict=True) if own)
        == "Name a fruit.good food"
    )
    examples = [one.reading("logit") for one in (model.example(FIRST, 0), judged, padded)]
    expected = torch.stack([weights(e.tokens[None]).logits[0, 0] for e in examples])
    assert_close(model.score(examples), expected, **LOOSE)
    made = ma.Attention()(model, padded)
    patterns = weights(padded.tokens[None], output_attentions=True).attentions
    assert_close(made.scores[0], torch.cat(patterns)[:, :, 2].mean(dim=(0, 1)), **LOOSE)
    made.save(tmp_path / "a.json")
    assert model.score(ma.Attribution.load(tmp_path / "a.json").example) == model.score(padded)
    found = ma.check(tiny.saved(weights, family, tmp_path / "model"))
    assert found.passed, found


@pytest.mark.filterwarnings("ignore:.*(undefined here|all scores are zero)")
@pytest.mark.parametrize("kind", KINDS)
def test_every_method_and_metric_works_or_refuses(kind):
    model, refused = pair(kind)[1], set()
    example, slow = (
        model.example(FIRST, pair="a film", gold=["blue"]),
        model.reaching(Reach.SEQUENCE),
    )
    for thing in contract.METHODS + contract.METRICS:
        try:
            fast = contract.outcome(thing, model, example)
        except ma.MechattrError:
            refused.add(describe(thing).partition("(")[0])
            continue
        assert_close(
            fast, contract.outcome(thing, slow, example), atol=1e-3, rtol=1e-3, equal_nan=True
        )
    assert refused == ({"CAGE"} if kind == "decoder" else {"ARCJSD", "CAGE", "CLP", "ReAGent"})
