"""Any table, written in each format and spelling, gives its own rows or names a cause."""

import csv

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mechattr as ma
from tests.data.helpers import requests

PIECES = ["a", "dull", " ", ",", ";", "|", "\t", "\n", '"', "'", "NA", "007", "1.0", "ü", "[", "#"]
CELL = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join).filter(str.strip)
TABLES = st.lists(st.tuples(CELL, CELL), min_size=1, max_size=6)
HEADERS = st.sampled_from([("text", "answer"), ("Text", "ANSWER"), ("review", "Answer")])
WRITERS = {
    "a.csv": lambda frame, file: frame.to_csv(file, index=False),
    "index.csv": lambda frame, file: frame.to_csv(file),
    "quoted.csv": lambda frame, file: frame.to_csv(file, index=False, quoting=csv.QUOTE_ALL),
    "excel.csv": lambda frame, file: frame.to_csv(
        file, index=False, sep=";", lineterminator="\r\n", encoding="utf-8-sig"
    ),
    "bars.csv": lambda frame, file: frame.to_csv(file, index=False, sep="|"),
    "a.csv.gz": lambda frame, file: frame.to_csv(file, index=False),
    "a.csv.zip": lambda frame, file: frame.to_csv(file, index=False),
    "a.tsv": lambda frame, file: frame.to_csv(file, index=False, sep="\t"),
    "a.txt": lambda frame, file: frame.to_csv(file, index=False, sep="\t"),
    "a.jsonl.xz": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "lines.json": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "records.json": lambda frame, file: frame.to_json(file, orient="records", indent=1),
    "columns.json": lambda frame, file: frame.to_json(file),
    "a.parquet": lambda frame, file: frame.to_parquet(file),
    "a.xlsx": lambda frame, file: frame.to_excel(file, index=False),
}


def read(source):
    return [(one.prompt, one.target) for one in requests(source, target="{answer}")]


@pytest.mark.parametrize("name", WRITERS)
@given(table=TABLES, header=HEADERS)
def test_a_written_table_gives_its_rows(tmp_path_factory, name, table, header):
    file = tmp_path_factory.mktemp("table") / name
    WRITERS[name](pd.DataFrame(table, columns=header), file)
    try:
        found = read(file)
    except (ma.MechattrWarning, ma.MechattrError) as doubt:
        found = str(doubt)
    if isinstance(found, str):  # Stray quotes could have made the same bytes.
        assert any("\n" in cell for row in table for cell in row)
        assert "quotes are read as text" in found or "lines that look like rows" in found
    else:
        assert found == [(text.strip(" \t"), answer) for text, answer in table]


@given(table=TABLES)
def test_a_table_joined_by_hand_gives_its_rows_or_names_a_cause(tmp_path_factory, table):
    """With no quoting, a cell that opens and closes its own quote reads as a quoted one."""
    table = [tuple(" ".join(cell.split()) for cell in row) for row in table]
    file = tmp_path_factory.mktemp("table") / "a.tsv"
    file.write_text("\n".join(map("\t".join, [("text", "answer"), *table])), encoding="utf-8")

    def unquoted(rows):
        return [[cell.replace('"', "").strip() for cell in row] for row in rows]

    try:
        found = read(file)
    except (ma.MechattrError, ma.MechattrWarning) as error:
        found = str(error)
    if isinstance(found, str):
        assert "is empty" in found or "a quote on line" in found
    else:
        assert unquoted(found) == unquoted(table)
