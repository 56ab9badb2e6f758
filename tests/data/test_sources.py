"""Tables in memory give their rows, and never the names of their columns."""

import datasets
import pandas as pd
import pyarrow
import pytest

import mechattr as ma
from tests.data.helpers import prompts, requests

COLUMNS = {"text": ["The sky is", "The grass is"], "target": [" blue", " green"]}
SOURCES = {
    "dict": lambda: COLUMNS,
    "frame": lambda: pd.DataFrame(COLUMNS, index=[7, 3]),
    "frame as a dict": lambda: pd.DataFrame(COLUMNS).to_dict(),
    "arrow": lambda: pyarrow.table(COLUMNS),
    "data set": lambda: datasets.Dataset.from_dict(COLUMNS),
    "slice": lambda: datasets.Dataset.from_dict(COLUMNS)[:3],
    "formatted": lambda: datasets.Dataset.from_dict(COLUMNS).with_format("pandas"),
    "stream": lambda: datasets.Dataset.from_dict(COLUMNS).to_iterable_dataset(),
}


@pytest.mark.parametrize("name", SOURCES)
def test_runs_and_examples_read_a_table_alike(llama, name):
    assert prompts(SOURCES[name]()) == COLUMNS["text"]
    examples = llama.examples(SOURCES[name]())
    assert [example.prompt.removeprefix("<s>") for example in examples] == COLUMNS["text"]
    assert [example.output for example in examples] == COLUMNS["target"]


def test_examples_come_from_a_file(llama, tmp_path):
    pd.DataFrame(COLUMNS).to_csv(tmp_path / "a.csv", encoding="utf-16")
    examples = llama.examples(str(tmp_path / "a.csv"), encoding="utf-16")
    assert [example.output for example in examples] == COLUMNS["target"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (datasets.DatasetDict(test=datasets.Dataset.from_dict(COLUMNS)), r"data\['test'\]"),
        ({"text": "The sky is"}, "Put a single row in a list"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns named 'text'"),
        (3, "Cannot read rows from a int"),
    ],
    ids=["splits", "one row", "repeated", "number"],
)
def test_what_is_no_table_is_refused(llama, source, message):
    for read in (prompts, llama.examples):
        with pytest.raises(ma.MechattrError, match=message):
            read(source)


def test_a_misspelt_column_does_not_change_the_question(llama):
    with pytest.raises(ma.MechattrError, match="'targets' meant as 'target'"):
        llama.examples({"text": ["The sky is"], "targets": [" blue"]})


def test_class_labels_have_their_names_in_memory_and_in_parquet(tmp_path):
    data = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]})
    data = data.cast_column("label", datasets.ClassLabel(names=["bad", "good"]))
    data.to_parquet(tmp_path / "a.parquet")
    for source in (data, tmp_path / "a.parquet"):
        assert [one.label for one in requests(source, label="{label}")] == ["good", "bad"]
