"""What a cell holds is the same, whichever way it was written."""

import json

import numpy as np
import pandas as pd
import pytest

import mechattr as ma
from mechattr.data.cells import ClassName, class_index
from tests.data.helpers import prompts, requests

CHAT = [{"role": "user", "content": "a dull film"}]
TEXT = "a dull film , truly bad"


def gold(value, text=TEXT, **settings):
    """The words that a rationale marks in the prompt."""
    (one,) = requests([{"text": text, "why": value}], gold_column="why", **settings)
    return [piece if isinstance(piece, str) else one.prompt[slice(*piece)] for piece in one.gold]


@pytest.mark.parametrize("template", [None, "Review: {text:explain} It was", "Review: {text}"])
@pytest.mark.parametrize(
    "value",
    [
        [0, 1, 0, 0, 1, 0],
        "[0,1,0,0,1,0]",
        np.array([0.0, 1.0, 0.0, 0.0, 1.0, 0.0]),
        [False, True, False, False, True, False],
        [[2, 6], [14, 19]],
        "[(2, 6), (14, 19)]",
        ["dull", "truly"],
        "['dull', 'truly']",
    ],
    ids=str,
)
def test_a_rationale_marks_the_same_words_however_it_is_written(value, template):
    assert gold(value, template=template) == ["dull", "truly"]


def test_characters_count_in_the_cell_as_it_was_saved():
    assert gold([4, 8], "  a dull film ") == ["dull"]


@pytest.mark.parametrize(
    ("value", "settings", "message"),
    [
        ([0, 1, 0], {}, "3 numbers, and the text has 6 words"),
        ([0, 1], {"text": "dull film"}, "second word or the first character"),
        ([[2, 60]], {}, "characters 0 to 23"),
        ([[2, 6]], {"template": "{text} or {text}"}, "not clear which text"),
        ("['dull' 'truly']", {}, "with commas between"),
        ([[2.5, 6]], {}, "must list pieces"),
    ],
)
def test_a_rationale_in_doubt_is_refused(value, settings, message):
    with pytest.raises(ma.MechattrError, match=message):
        gold(value, **settings)


@pytest.mark.parametrize("row", ['" The sky is "," blue"," green"', "The sky is, blue, green"])
def test_only_a_target_and_a_foil_keep_their_spaces(tmp_path, row):
    (tmp_path / "a.csv").write_text(f"text,yes,no\n{row}\n")
    (one,) = requests(tmp_path / "a.csv", target="{yes}", foil=" {no}")
    assert (one.prompt, one.target, one.foil) == ("The sky is", " blue", " green")


def test_a_python_string_is_the_prompt_as_it_is_and_a_cell_keeps_line_breaks():
    assert prompts([" a ", {"text": " <|turn|>assistant\n"}]) == [" a ", "<|turn|>assistant\n"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "a.xlsx"])
def test_chats_and_lists_survive_pandas(tmp_path, name):
    frame = pd.DataFrame({"messages": [CHAT], "answers": [[" A", " B"]]})
    write = {
        "a.jsonl": lambda file: frame.to_json(file, orient="records", lines=True),
        "a.csv": frame.to_csv,
        "a.parquet": frame.to_parquet,
        "a.xlsx": frame.to_excel,
    }
    write[name](tmp_path / name)
    (one,) = requests(tmp_path / name, target="{answers}")
    assert (one.prompt, one.target) == (CHAT, ma.any_of([" A", " B"]))


def test_text_that_only_looks_like_a_list_or_a_number_stays_as_it_is(tmp_path):
    texts = ["[1, 2, 3]", "[citation needed]", "1.10"]
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "a.csv")
    assert prompts(tmp_path / "a.csv") == texts
    (tmp_path / "a.jsonl").write_text('{"text": 1.10}\n' + json.dumps({"text": [5, 6]}))
    assert prompts(tmp_path / "a.jsonl") == ["1.10", [5, 6]]


@pytest.mark.parametrize("label", [1, 1.0, "1", "1.0", " 1 ", True, np.int64(1), "Positive"])
def test_a_label_names_its_class(label):
    assert class_index(("NEGATIVE", "POSITIVE"), label) == 1


@pytest.mark.parametrize("label", ["pos", 2, -1, 0.5, ""])
def test_a_label_that_names_no_class_is_refused(label):
    with pytest.raises(ma.MechattrError, match="NEGATIVE"):
        class_index(("NEGATIVE", "POSITIVE"), label)


def test_a_data_sets_class_goes_by_name_and_then_by_number():
    label = ClassName.of(0, ["positive", "negative"])
    assert class_index(("NEGATIVE", "POSITIVE"), label) == 1
    assert class_index(("LABEL_0", "LABEL_1"), label) == 0
    with pytest.raises(
        ma.MechattrError, match="are pos, neg, and the model's are NEGATIVE, POSITIVE"
    ):
        class_index(("NEGATIVE", "POSITIVE"), ClassName.of(0, ["pos", "neg"]))
    with pytest.raises(ma.MechattrError, match="Map the labels"):
        class_index(("negative", "neutral"), label)
