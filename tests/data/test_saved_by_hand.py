"""Files that were joined, edited or exported in ways that used to change their rows in silence."""

import json

import openpyxl
import pandas as pd
import pytest

import mechattr as ma
from mechattr.data.cells import NeededColumns
from mechattr.data.tables import rows_of

FRAME = pd.DataFrame({"text": ["a cat", "a dog", "up"], "n": [1, 2, 3]})


def texts(path):
    def text(row):
        try:
            return row if isinstance(row, str) else row.text("text")
        except ma.MechattrError as error:
            return str(error)

    return [text(row) for row in rows_of(path, NeededColumns())]


@pytest.mark.parametrize("columns", [["text"], ["text", "n"]])
@pytest.mark.parametrize("quoting", [0, 1])
def test_exports_that_were_joined_have_one_header(tmp_path, columns, quoting):
    export = "\ufeff" + FRAME[columns].to_csv(index=False, quoting=quoting)
    (file := tmp_path / "a.csv").write_text(export * 2, encoding="utf-8")
    assert texts(file) == FRAME["text"].tolist() * 2
    file.write_text(export.rstrip() + export, encoding="utf-8")
    with pytest.raises(ma.MechattrError, match="line 4: another file's header follows a row"):
        texts(file)


def test_a_second_header_in_another_order_is_refused(tmp_path):
    (file := tmp_path / "a.csv").write_text("text,n\na cat,1\nn,text\n2,a dog\n")
    with pytest.raises(ma.MechattrError, match="Line 3 is the header again"):
        texts(file)


@pytest.mark.parametrize(
    "content",
    ['text,n\nup,0\n"a,1\nb",2\n', 'n,text\n0,up\n1,"a\n2,b"\n', 'text\nup\n"a\nb\nc\nd"\ne\n'],
)
def test_a_stray_quote_is_refused_with_its_line(tmp_path, content):
    (file := tmp_path / "a.csv").write_text(content)
    with pytest.raises(ma.MechattrError, match="a quote on line 3 makes one cell"):
        texts(file)


@pytest.mark.parametrize("columns", [["text"], ["text", "n"]])
def test_cells_span_lines_in_a_file_that_shows_its_quotes_are_meant(tmp_path, columns):
    frame = FRAME.assign(text=["one, two\nthree", "a\nb", "up, down"])
    frame[columns].to_csv(file := tmp_path / "a.csv", index=False)
    assert texts(file) == frame["text"].tolist()


def test_a_long_cell_is_refused_for_its_length(tmp_path):
    (file := tmp_path / "a.csv").write_text(f"text,n\n{'a' * 140_000},1\n")
    with pytest.raises(ma.MechattrError, match="line 2: a cell is longer than 131,072 characters"):
        texts(file)


@pytest.mark.parametrize("orient", ["records", "columns", "split", "table", "index", "data"])
def test_json_in_every_shape_that_pandas_writes(tmp_path, orient):
    wrapped = json.dumps({"version": "1", "data": FRAME.to_dict("records")})
    (file := tmp_path / "a.json").write_text(
        wrapped if orient == "data" else FRAME.to_json(orient=orient)
    )
    assert texts(file) == FRAME["text"].tolist()


def test_a_workbook_loses_no_row_and_shows_its_line_breaks(tmp_path):
    book = openpyxl.Workbook()
    for cell in ["text", "one_x000D_\ntwo", "#N/A", '=UPPER("a")', None, "NA"]:
        book.active.append([cell])
    book.save(file := tmp_path / "a.xlsx")
    shown, error, formula, last = texts(file)
    assert (shown, last) == ("one\ntwo", "NA")
    assert "A3 shows the error #N/A" in error
    assert "formula in A4 has no value yet" in formula


@pytest.mark.parametrize("name", ["reveiws.csv", "my reviews.jsonl.gz", "data/reviews.cvs"])
def test_a_missing_file_is_no_prompt(llama, name):
    with pytest.raises(ma.MechattrError, match="There is no file"):
        llama.examples(name)
    assert llama.examples([name])[0].prompt == name


@pytest.mark.parametrize(
    ("prompt", "target", "runs_together"),
    [
        *[("The sky is", word, True) for word in ("blue", "4", "Émile", "синее")],
        ("Небо", "blue", True),
        ("Answer:", "4", True),
        ("In 1984", "he", True),
        *[("The year 17", "32", False), ("It is 3.", "5", False), ("in>", "out", False)],
        *[("天空是", "蓝", False), ("The sky is", ".", False), ("The sky is", " blue", False)],
    ],
)
def test_a_cell_is_not_run_into_the_prompts_last_word(
    llama, tmp_path, prompt, target, runs_together
):
    (file := tmp_path / "a.csv").write_text(f"text,target\n{prompt},{target}\n", encoding="utf-8")

    def run(template):
        settings = {"methods": ma.Uniform(), "metrics": [], "task": ma.Task(target=template)}
        return (
            ma.run(llama, file, out=tmp_path / "run", **settings).attributions(0)["Uniform"].example
        )

    if runs_together:
        for read in (lambda: llama.examples(file), lambda: run("{target}")):
            with pytest.raises(ma.MechattrError, match="with no space"):
                read()
    assert run("{target:joined}" if runs_together else "{target}").text == prompt + target


def test_escape_codes_do_not_reach_the_terminal(llama, tmp_path):
    (file := tmp_path / "\x1b[2Ja.jsonl").write_text(json.dumps({"\x1b[31mwords": "a cat"}))
    with pytest.raises(ma.MechattrError) as caught:
        ma.run(llama, file, out=tmp_path / "run")
    assert "\x1b" not in str(caught.value)
    assert str(caught.value).count("\\x1b") == 2
