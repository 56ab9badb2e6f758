import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mechattr as ma
from tests import tiny


def test_words_come_from_offsets_whatever_the_tokenizer(family):
    model = tiny.model(family)
    attribution = ma.Random()(model, tiny.example(model, "unbelievable\nnews"))
    pooled = attribution.by(ma.words)
    text = pooled.columns.any(attribution.example.user_text)
    assert list(itertools.compress(pooled.labels, text)) == ["unbelievable", "news"]
    assert_close(pooled.scores.sum(), attribution.scores.sum())


def test_the_output_is_grouped_too(llama):
    attribution = ma.Random()(llama, llama.example("Snow is", " Kilimanjaro rises"))
    pooled = attribution.by(ma.words)
    assert pooled.target_labels == ["Kilimanjaro", "rises"]
    assert_close(pooled.scores[0, 1], attribution.scores[:-1, 1].sum())
    assert len(attribution.by(ma.words, rows=False).scores) == len(attribution.scores) > 2
    assert attribution.by(ma.words, rows=ma.sentences).target_labels == ["Kilimanjaro rises"]


def test_byte_pieces_make_whole_characters(gpt2):
    attribution = ma.Uniform()(gpt2, gpt2.example("Grüße 你好", " B"))
    pooled = attribution.by(ma.words)
    assert pooled.labels == ["Grüße", "你", "好", "B"]
    assert pooled.scores[0, 2] == len("好".encode())
    assert not any("\ufffd" in label for label in attribution.labels)


@pytest.mark.parametrize("by_name", [False, True])
def test_named_spans_are_units(llama, by_name):
    spans = {"first": "hot>cold", "second": "up>down", "query": "in>"}
    example = llama.example("hot>cold\nup>down\nin>", " B", spans=spans)
    attribution = ma.Random()(llama, example)
    pooled = attribution.by(list(spans) if by_name else spans)
    assert pooled.labels == ["<s>", "first", "\n", "second", "\n", "query", "B"]
    assert_close(pooled.scores[0, 3], attribution.scores[0, slice(*example.spans["second"])].sum())
    with pytest.raises(ma.MechattrError, match="already pooled"):
        pooled.by(ma.words)
    with pytest.raises(ma.MechattrError, match="share a token"):
        attribution.by({"a": "hot>", "b": ">cold"})


@pytest.mark.parametrize(
    "expected",
    [
        ["Dr. Smith paid 3.50 dollars.", "He left!"],
        ["Grüße an alle.", "Then 你好 came.", "The end."],
        ["你好。", "世界！", "好"],
        ["<think>", "Hmm.", "</think>", "So."],
        ["1. First step.\n", "2. Second step.\n\n", "Done"],
    ],
)
def test_sentences_split_as_a_reader_expects(expected):
    text = " ".join(expected)
    assert [text[a:b].strip() for a, b in ma.sentences(text)] == [s.strip() for s in expected]


def test_every_token_of_a_reasoning_trace_is_in_one_sentence(gpt2):
    steps = ["<think>", "1. Pay 3.5.", "2. Hi", "</think>", "你好。", "Yes"]
    example = gpt2.example("Hi", "{}\n{}\n\n{}\n{}\n\n{}{}".format(*steps))
    pooled = ma.Uniform()(gpt2, example).by(ma.sentences)
    assert pooled.target_labels == steps
    assert pooled.scores.sum() == example.visible.sum()


def test_words_keep_contractions_numbers_and_marks():
    text = "don't pay 3.50, नमस्ते 👍🏽!"
    assert [text[a:b] for a, b in ma.words(text)] == [
        "don't",
        "pay",
        "3.50",
        ",",
        "नमस्ते",
        "👍🏽",
        "!",
    ]


@pytest.mark.filterwarnings("ignore:The prompt ends in a space")
@given(
    st.text("ab .\n!你é", min_size=1, max_size=9),
    st.text("ab .\n你", min_size=1, max_size=5),
    st.sampled_from([ma.words, ma.sentences]),
)
def test_pooling_keeps_the_total_and_every_character(prompt, target, units):
    model = tiny.model("gpt2")
    attribution = ma.Random()(model, model.example(prompt, target))
    pooled = attribution.by(units)
    assert_close(pooled.scores.sum(), attribution.scores.sum())
    assert "".join("".join(pooled.labels).split()) == "".join((prompt + target).split())


def test_shuffling_permutes_the_users_text_alone(llama):
    attribution = ma.Random()(llama, tiny.example(llama))
    shuffled, text = attribution.shuffled(), attribution.example.user_text
    assert shuffled.scores[:, ~text].equal(attribution.scores[:, ~text])
    assert shuffled.scores.sort().values.equal(attribution.scores.sort().values)
    assert shuffled.scores.equal(attribution.shuffled().scores)
    assert not shuffled.scores.equal(attribution.shuffled(seed=1).scores)
    assert_close(attribution.normalised().scores.abs().sum(dim=1), torch.ones(3))


def test_the_users_own_scores_are_checked(llama):
    example = llama.example("Hi", " B")
    assert ma.Attribution(example, np.array([[1, 2, 0]])).scores.tolist() == [[1.0, 2.0, 0.0]]
    with pytest.warns(ma.MechattrWarning, match="after their target"):
        assert ma.Attribution(example, [[1, 2, 3]]).scores[0, 2] == 0
    for scores, message in [
        (torch.ones(3), r"shape \[3\].*\[1, 3\]"),
        ([[0, float("nan"), 0]], r"\[0, 1\] is NaN"),
        ([["a", "b", "c"]], "array of numbers"),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            ma.Attribution(example, scores)


def test_a_bad_setting_is_refused_when_the_method_is_built():
    for attempt, message in [
        (lambda: ma.GradELLM(layers=0), "layers=0"),
        (lambda: ma.GradELLM(kv_map="tiled"), "'model' or 'tile'"),
        (lambda: ma.Occlusion(baseline="blank"), "'mean', 'zero'"),
        (lambda: ma.PiSoftNC(routing="fixed"), "callable"),
        (lambda: ma.PiSoftNC(grid=(0.5, 0.2)), "rising"),
        (lambda: ma.PiSoftNS(grid=(0.5, 2)), "less than or equal to 1"),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            attempt()
