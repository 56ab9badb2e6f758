"""Words, sentences, spans and ids as people give them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mechattr as ma
from tests import tiny


def pieces(splitter, text):
    return [text[start:end].strip() for start, end in splitter(text)]


@pytest.mark.parametrize(
    "sentences",
    [
        ["Anna left in the '90s.", "The cat is black.", "Tom is in his parents' town.", "Where?"],
        ['Read: "Anna is in Paris.', "The cat is black.", 'Tom is in Rome."', "Where is Tom?"],
        ["“It rains.", "It is cold.”", "(Tom is out.", "He walks.)", "«Oui.»", "Fine."],
        ['"Stop!" he said.', "Dr. Lee didn't (see Fig. 2).", "It's 3.5 km."],
    ],
)
def test_quotes_and_brackets_do_not_join_sentences(sentences):
    assert pieces(ma.sentences, " ".join(sentences)) == sentences


@given(st.text("aB .!?\"'()\n“”好。", max_size=30))
def test_sentences_lose_nothing(text):
    assert "".join("".join(pieces(ma.sentences, text)).split()) == "".join(text.split())


def test_a_script_without_spaces_has_a_word_for_each_character():
    assert pieces(ma.words, "我喜欢GPT2，很好") == ["我", "喜", "欢", "GPT2", "，", "很", "好"]
    assert pieces(ma.words, "안녕 하세요 नमस्ते") == ["안녕", "하세요", "नमस्ते"]


def test_a_mark_that_the_tokenizer_drops_stays_with_its_word(bert):
    text = "The cafe\u0301 stinks e\u0301\u0301 a"
    assert ma.Uniform()(bert, bert.example(text)).by(ma.words).labels[1:-1] == text.split()


def test_a_splitter_ends_its_units_where_it_says(llama):
    example = llama.example("a cat is up and dog in Paris", " now")

    def animals(text):
        return [(text.find(x), text.find(x) + 3) for x in ("cat", "dog") if x in text]

    labels = ma.Occlusion(units=animals)(llama, example).labels
    assert labels == ["<s>", "a", "cat", "is up and", "dog", "in Paris", "now"]
    for wrong in (str.split, lambda text: [(0, 99)], lambda text: None):
        with pytest.raises(ma.MechattrError, match=r"must give the \(start, end\) characters"):
            ma.Occlusion(units=wrong)(llama, example)


def test_a_piece_of_the_text_is_a_whole_word_first(llama):
    example = llama.example("cats and a cat", " is", spans={"x": "cat", "y": "ats"}, gold=["cat"])
    assert example.spans["x"] == (example.n_prompt - 1, example.n_prompt)
    assert example.gold == (example.n_prompt - 1,)
    with pytest.raises(ma.MechattrError, match="occurs 2 times"):
        llama.example("cats and cats", " is", spans={"x": "cat"})


@pytest.mark.parametrize("ending", ["\n$$", "\n```\n", "\n\\end{align}\n\\]", "\n</answer>"])
def test_the_answer_is_not_the_markup_that_closes_it(gpt2, ending):
    example = gpt2.example("A cat. A dog.", f" So.\n$$\n\\boxed{{18}}{ending}")
    graph = ma.Graph(ma.Uniform()(gpt2, example).by(ma.sentences))
    assert graph.labels[graph.n_prompt + graph.answer] == "\\boxed{18}"


def test_a_span_is_carried_to_the_same_words_or_the_same_place(llama):
    def carried(other, span):
        spans = {"x": span}
        example = llama.example(
            " one two up down cat dog is", " A", spans=spans, counterfactual=other
        )
        run = example.counterfactual.spans.get("x")
        return run and "".join(example.counterfactual.labels[slice(*run)]).strip()

    assert carried(" three four five up down six is", "up down") == "up down"
    assert carried(" three four five up down six is", "cat dog") == "six"
    assert carried(" three four five up down six is", "dog") is None
    assert carried(" two one up down cat dog is", "one") == "two"
    assert carried(" six five hot cold film food is", "up down") == "hot cold"


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "roberta"])
def test_one_row_of_a_padded_batch_is_refused(name):
    model, tokenizer = tiny.model(name), tiny.tokenizer_of(name)
    ids = tokenizer("a dull film")["input_ids"]
    assert model.example(ids).prompt.strip() == "a dull film"
    for pad in {tokenizer.pad_token_id, tokenizer.eos_token_id} - {None}:
        for padded in ([pad, *ids], [*ids, pad, pad]):
            with pytest.raises(ma.MechattrError, match="padding"):
                model.example(torch.tensor(padded))


def test_a_huge_text_is_refused_before_it_is_all_tokenised(gpt2):
    for ask in (gpt2.example, lambda text: gpt2.example("a cat", text)):
        with pytest.raises(ma.MechattrError, match=r"20,000,00\d characters and over [\d,]{5,6} t"):
            ask("a dull cat" * 2_000_000)
