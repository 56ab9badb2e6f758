"""From text, ids and messages to the ids that are fed."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mechattr as ma
from mechattr.core.units import characters
from tests import tiny


def pieces(example, mask):
    return "".join(label for label, keep in zip(example.labels, mask, strict=True) if keep)


def test_text_is_shown_as_typed(family):
    example = tiny.example(tiny.model(family), "Wait , is it ?")
    shown = "".join(characters(example).labels)
    assert example.prompt == "Wait , is it ?"
    assert example.prompt in shown


def test_the_words_of_every_role_are_text_and_the_template_is_not(llama):
    messages = [
        {"role": "system", "content": "Hi"},
        {"role": "user", "content": " user Name a fruit. "},
    ]
    example = llama.generate(messages, max_tokens=2)
    expected = llama.hooked.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert example.tokens[: example.n_prompt].tolist() == expected["input_ids"]
    assert pieces(example, example.user_text) == "Hiuser Name a fruit."


def test_a_message_may_be_in_parts_or_only_call_a_tool(llama):
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}
    parts = [{"type": "text", "text": "The sky"}, {"type": "text", "text": " is"}]
    chat = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "blue"},
    ]
    example = llama.example(chat, " Yes")
    assert pieces(example, example.user_text) == "The sky isblue"
    assert "None" not in example.prompt
    with pytest.raises(ma.MechattrError, match="Images and sound"):
        llama.example([{"role": "user", "content": [{"type": "image", "url": "a.png"}]}], " Yes")
    with pytest.raises(ma.MechattrError, match="needs a 'role' and a 'content'"):
        llama.example([{"role": "user", "content": None}], " Yes")


def test_a_prefilled_answer_is_continued(llama):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "The sky"}]
    assert llama.example(chat, " is").prompt.endswith("assistant\nThe sky")


@pytest.mark.parametrize(
    "prompt", ["3 + 4 =", "<s>3 + 4 =", [{"role": "user", "content": "3 + 4 ="}]]
)
def test_there_is_exactly_one_bos(llama, prompt):
    assert llama.example(prompt, " 7").tokens.tolist().count(0) == 1


def test_no_bos_where_the_models_own_tokenizer_adds_none(gpt2):
    assert gpt2.example("Yes", " B").n_prompt == 1


def test_the_first_target_token_is_neither_lost_nor_doubled(decoder):
    example = tiny.model(decoder).example("Pick A or B:", " B")
    assert (example.target_labels, example.output) == ((" B",), " B")


@pytest.mark.filterwarnings("ignore:The prompt ends in a space")
def test_nothing_is_retokenised_across_the_join(decoder):
    model = tiny.model(decoder)
    example = model.example("The capital is ", "Paris now")
    assert example.text == "The capital is Paris now"
    assert example.output == "Paris now"
    assert (
        example.tokens[: example.n_prompt].tolist()
        == model.example("The capital is ", " B").tokens[:-1].tolist()
    )
    assert model.hooked.tokenizer.decode(example.tokens, skip_special_tokens=True) == example.text


def test_a_supplied_answer_is_teacher_forced():
    weights, model = tiny.pair("llama")
    example = model.example("The sky is", " green", readout="log_prob")
    expected = weights(example.tokens[None]).logits[0, -2].log_softmax(-1)[example.tokens[-1]]
    assert_close(model.log_probs(example), expected[None])
    assert_close(model.score(example), expected)
    assert_close(model.score(example.reading("probability")), expected.exp())


def test_a_contrast_of_unequal_length_shows_its_pairing(llama):
    short = llama.example("a dull", " cat", foil=" hippopotamus")
    long = llama.example("a dull", " hippopotamus", foil=" cat")
    assert short.target_labels == (" cat vs hippopotamus",)
    assert long.target_labels[0].endswith("vs cat")
    assert long.output == " hippopotamus"
    assert set(long.foils[1:]) == {-1}
    assert_close(llama.score(short), llama.log_probs(short).sum() - llama.log_probs(long).sum())
    assert_close(llama.score(long), -llama.score(short))


@given(
    st.text(
        st.characters(exclude_categories=["Cs"], exclude_characters="\ufffd"),
        min_size=1,
        max_size=6,
    )
)
def test_any_text_survives_as_prompt_as_ids_and_as_target(text):
    model = tiny.model("gpt2")
    example = model.example(text, text)
    assert (example.prompt, example.output) == (text, text)
    assert model.example(example.tokens[: example.n_prompt], example.targets).text == text + text


def test_a_class_is_named_numbered_or_predicted(bert):
    predicted = bert.example("a dull film")
    assert predicted.targets == (int(bert.logits(predicted.tokens).argmax()),)
    contrast = bert.example("a dull film", "POSITIVE", foil=0)
    assert contrast.target_labels == ("positive vs negative",)
    logits = bert.logits(contrast)[0]
    assert_close(bert.score(contrast), logits[2] - logits[0])


def test_spans_are_found_by_text_or_by_characters(llama):
    example = llama.example("hot cold hot", " up", spans={"a": "cold", "b": (9, 12)}, gold=["cold"])
    assert [example.labels[slice(*run)] for run in example.spans.values()] == [
        (" cold",),
        (" hot",),
    ]
    assert example.gold == (example.spans["a"][0],)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda m: m.generate(""), "prompt is empty"),
        (lambda m: m.generate([]), "prompt is empty"),
        (lambda m: m.generate("<s>"), "empty but for special"),
        (lambda m: m.generate([{"role": "user", "content": ""}]), "empty but for special"),
        (lambda m: m.generate([{"content": "Hi"}]), "needs a 'role'"),
        (lambda m: m.generate("a\udc80"), "not valid UTF-8"),
        (lambda m: m.generate([5, 10**6]), "holds id 1000000"),
        (lambda m: m.generate(torch.ones(3)), "text or one sequence of token ids"),
        (lambda m: m.generate(" cat" * 70), "71 tokens.*holds 64"),
        (
            lambda m: m.generate(" cat" * 59, max_tokens=8),
            r"\(60 tokens\) with all but the last of 8.*holds 64",
        ),
        (lambda m: m.generate("Hi", max_tokens=0), "at least 1"),
        (lambda m: m.example(" cat" * 60, " dog" * 9), "69 tokens.*holds 64"),
        (lambda m: m.example("Hi", ""), "target is empty"),
        (lambda m: m.example("Hi", " cat", foil=" cat dog"), "same tokens"),
        (lambda m: m.example("Hi", " cat", spans={"s": "dog"}), "not in the text"),
        (
            lambda m: m.example("a cat cat", " B", spans={"s": "cat"}),
            r"2 times.*\(2, 5\), \(6, 9\)",
        ),
        (lambda m: m.example("Hi", " B", spans={"s": (1, 9)}), "cover no token"),
        (lambda m: m.example("Hi", " B", spans={"prompt": "Hi"}), "already has"),
        (lambda m: m.examples(["Hi", {"text": "Hi"}]), "Row 1"),
        (lambda m: m.examples(["Hi", ""]), "Row 1: The prompt is empty"),
        (lambda m: m.example("Hi", " B", spans={"s": 1}), "A span is a piece"),
        (lambda m: ma.GradELLM()(m.hooked, m.example("Hi")), r"ma.Model\(hooked\)"),
        (lambda m: ma.SoftNC()(m.hooked, ma.Random()(m, m.example("Hi"))), r"ma.Model\(hooked\)"),
        (lambda m: ma.evaluate(m, [], [ma.Deletion]), "Give two lists"),
        (lambda m: m.score(["Hi"]), "Expected an example"),
        (lambda m: m.score(tiny.model("bert").example("Hi")), "another model"),
        (lambda _: tiny.model("bert").generate("Hi"), "does not generate"),
        (lambda _: tiny.model("bert").example("Hi", "happy"), "negative, neutral, positive"),
        (lambda _: tiny.model("bert").example(" "), "empty"),
        (lambda _: tiny.model("roberta").example(" cat" * 61), "63 tokens.*holds 62"),
        (
            lambda _: tiny.model("bert").example([{"role": "user", "content": "Hi"}]),
            "no chat template",
        ),
    ],
)
def test_bad_input_names_its_cause(llama, attempt, message):
    with pytest.raises(ma.MechattrError, match=message):
        attempt(llama)
