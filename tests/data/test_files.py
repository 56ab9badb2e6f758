"""A file as people save it gives the clean file's rows, or a message that names the cause."""

import json

import pandas as pd
import pytest

import mechattr as ma
from tests.data.helpers import prompts, requests

TEXTS = ["a dull film, truly", "NA", "null", "007", 'she said "no"; Grüße']
CLEAN = 'text,label\n"a dull film, truly",0\nNA,1\nnull,0\n007,1\n"she said ""no""; Grüße",0\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("bom.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("case.csv", CLEAN.replace("text,label", " Text , LABEL,,")),
        ("empty.csv", "\n" + CLEAN.replace("\nNA", "\n\n,\n , \nNA") + ",\n"),
        ("joined.csv", CLEAN.replace("null", "text,label\nnull")),
        (
            "semicolons.csv",
            'label;text\n0;a dull film, truly\n1;NA\n0;null\n1;007\n0;"she said ""no""; Grüße"',
        ),
        ("tabs.tsv", "text\tlabel\n" + "".join(f"{text} \t0\n" for text in TEXTS)),
        ("table.txt", "text\tlabel\n" + "".join(f"{text}\t0\n" for text in TEXTS)),
        ("lines.json", "\n".join(json.dumps({"text": text}) for text in TEXTS)),
        ("columns.json", pd.DataFrame({"text": TEXTS}).to_json()),
        ("lines.txt", "\ufeff" + "\n\n".join(TEXTS)),
        ("rows.jsonl", "\n\n".join(json.dumps({"Sentence": text}) for text in TEXTS)),
        ("rows.json", json.dumps([{"prompt": text} for text in TEXTS])),
    ],
)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert prompts(tmp_path / name) == TEXTS


def test_a_title_is_passed_over_aloud_and_a_row_is_never_taken_for_the_header(tmp_path):
    file = tmp_path / "a.csv"
    file.write_bytes(("Film reviews, 2026\nText\n\n" + CLEAN).encode())
    with pytest.warns(ma.MechattrWarning, match="header is on line 4"):
        assert prompts(file) == TEXTS
    file.write_text('text\nfirst\ntext\n"review"\n"prompt, and more"\n')
    assert prompts(file) == ["first", "text", "review", "prompt, and more"]


@pytest.mark.parametrize("title", ["Review,,", "Text,", "Review,,\n,,\nMade in 2026,,"])
def test_a_title_with_empty_cells_is_no_header(tmp_path, title):
    (tmp_path / "a.csv").write_bytes(f"{title}\n{CLEAN}".encode())
    with pytest.warns(ma.MechattrWarning, match="header is on line"):
        assert prompts(tmp_path / "a.csv") == TEXTS


def test_a_table_named_txt_gives_its_column(tmp_path):
    file = tmp_path / "a.txt"
    file.write_text("text\tlabel\na dull film\t0\nwarm\t1\n")
    found = requests(file, text_column="text", label="{label}")
    assert [(one.prompt, one.label) for one in found] == [("a dull film", "0"), ("warm", "1")]
    file.write_text("a dull film\t0\nwarm\t1\n")
    with pytest.warns(ma.MechattrWarning, match="has tabs, but no header"):
        assert len(prompts(file)) == 2


def test_stray_quotes_do_not_join_rows(tmp_path):
    texts = ["one", '"two', "three", 'four"', "five"]
    (tmp_path / "a.tsv").write_text("text\tn\n" + "".join(f"{text}\t0\n" for text in texts))
    with pytest.warns(ma.MechattrWarning, match="line 3 would join lines"):
        assert prompts(tmp_path / "a.tsv") == texts
    (tmp_path / "a.csv").write_text("text,n\n" + "".join(f"{text},0\n" for text in texts))
    with pytest.raises(ma.MechattrError, match="line 3 makes one cell of 3 lines"):
        prompts(tmp_path / "a.csv")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_is_a_setting(tmp_path, encoding):
    (tmp_path / "a.csv").write_bytes(CLEAN.encode(encoding))
    assert prompts(tmp_path / "a.csv", encoding=encoding) == TEXTS
    with pytest.raises(ma.MechattrError, match="no encoding 'klingon'"):
        prompts(tmp_path / "a.csv", encoding="klingon")


def test_a_workbook_is_read_from_the_one_sheet_that_has_the_columns(tmp_path):
    def save(**sheets):
        with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
            for name, columns in sheets.items():
                pd.DataFrame(columns).to_excel(book, sheet_name=name, index=False)
        return tmp_path / "a.xlsx"

    assert prompts(save(notes={"author": ["me"]}, data={"Text": TEXTS})) == TEXTS
    with pytest.raises(ma.MechattrError, match="several sheets: train, test"):
        prompts(save(train={"text": TEXTS}, test={"text": TEXTS}))


def test_parquet_and_hugging_face_data_sets(tmp_path):
    pd.DataFrame({"text": TEXTS}).to_parquet(tmp_path / "train.parquet")
    assert prompts(tmp_path / "train.parquet") == prompts(f"hf:{tmp_path}:train") == TEXTS


def test_a_tsv_may_be_quoted_or_not(tmp_path):
    file = tmp_path / "a.tsv"
    file.write_text('text\tn\n"two\nlines, ""quoted"""\t1\n')
    assert prompts(file) == ['two\nlines, "quoted"']
    file.write_text('text\tn\n" as gloria\t1\nshe said " no\t2\n')
    assert prompts(file) == ['" as gloria', 'she said " no']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("a.csv", CLEAN.encode("cp1252"), "not UTF-8"),
        ("a.csv", b"words,label\nhi,0", "no header with one of text.*'words,label'"),
        ("a.csv", b"", "no header"),
        ("a.csv", b"text,Text\na,b", "two columns named 'text'"),
        ("a.csv", b"text,review\na,b", "Which column is the text"),
        ("a.csv", b'text,n\nok,1\n"torn,2\nlost,3', "line 3.*double"),
        ("a.csv", b"text,n\ndull, truly,1", "Line 2 has 3 cells"),
        ("a.csv", b"text,n\n,1", "'text' is empty"),
        ("a.jsonl", b'{"text": "torn', "Line 1 is not JSON"),
        ("a.json", b'"a"', "list of rows"),
        ("a.jsonl", b'[{"text": "a"}, {"text": "b"}]', "Name such a file .json"),
        ("a.json", b"[", "not a valid .json"),
        ("a.parquet", b"PAR1", "not a valid .parquet"),
        ("a.xlsx", b"", "not a valid .xlsx"),
        ("a.csv.gz", b"text\nnot compressed", "Cannot read.*gzip"),
        ("a.tsv", b'text\n"one\ntwo"\n', "one cell or several rows"),
        ("a.json", b'{"text": ["a", "b"], "n": [1]}', "differ in length"),
        ("a.docx", b"", "Cannot tell the format"),
    ],
)
def test_what_cannot_be_read_names_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ma.MechattrError, match=message):
        prompts(tmp_path / name)


@pytest.mark.parametrize("template", ["{text", "{text:>9}", "{}", "no column", "{text!r}"])
def test_a_bad_template_is_refused_at_once(template):
    with pytest.raises(ma.MechattrError, match="template"):
        ma.Task(template=template)
