"""What a run says before it spends, and what its failures cost."""

import json
import math
import re

import datasets
import pandas as pd
import pytest
import torch

import mechattr as ma
from tests import tiny
from tests.runs.helpers import TEXTS, correct


def test_a_run_first_shows_its_data_its_first_example_and_its_passes(llama, tmp_path, capsys):
    pd.DataFrame({"text": TEXTS, "why": ["sky"] * 4}).to_csv(file := tmp_path / "a.csv")
    task = ma.Task(template="Note: {text:explain}", chat=True, target=" cat", gold_column="why")
    settings = {"methods": ma.Saliency(), "metrics": [], "task": task, "out": tmp_path / "run"}
    assert ma.run(llama, file, dry_run=True, **settings) is None
    shown = capsys.readouterr().out
    assert not (tmp_path / "run").exists()
    assert f"Data: {file}, 4 rows." in shown
    assert repr("<s><|turn|>user\nNote: The sky is blue<|end|>\n<|turn|>assistant\n") in shown
    assert re.search(r"explained ' The sky is blue'\n.*' cat'.*\n +rationale ' sky'", shown)
    assert "took 1 forward and 1 backward, so 4 rows will take about 4 and 4" in shown
    run = ma.run(llama, file, **settings)
    assert shown in capsys.readouterr().err
    header = json.loads((tmp_path / "run" / "run.json").read_bytes())
    assert header["data"] == [{"source": "a.csv", "rows": 4}]
    assert ">a.csv (4 rows)" in run.report().to_html()


def test_rows_that_were_cut_from_the_data_are_named(llama, tmp_path):
    settings = {"methods": ma.Random(), "metrics": ma.Deletion(), "out": tmp_path}
    ma.run(llama, [*TEXTS, "cat", "dog"], **settings)
    assert ma.run(llama, TEXTS, limit=1, **settings).summary()["n"].tolist() == [1]
    assert ma.run(llama, TEXTS[:2], **settings).summary()["n"].tolist() == [2]
    assert "also hold 4 more rows" in ma.Run(tmp_path).report().to_html()


def test_labels_are_read_as_classes_or_refused(bert, tmp_path):
    said = [bert.example(text).targets[0] for text in TEXTS]
    labels = [*said[:3], (said[3] + 1) % 3]
    pd.DataFrame({"text": TEXTS, "label": map(float, labels)}).to_csv(tmp_path / "a.csv")
    assert correct(bert, tmp_path / "a.csv", tmp_path / "floats") == [True, True, True, False]
    data = datasets.Dataset.from_dict({"text": TEXTS, "label": [2 - one for one in labels]})
    data = data.cast_column("label", datasets.ClassLabel(names=["positive", "neutral", "negative"]))
    assert correct(bert, data, tmp_path / "names") == [True, True, True, False]
    with pytest.raises(ma.MechattrError, match=r"row 1 .* names no class"):
        correct(bert, {"text": TEXTS[:2], "label": ["positive", "neg"]}, tmp_path / "short")
    assert not (tmp_path / "short" / "run.json").exists()


@pytest.mark.parametrize("field", ["steps", "curve"])
def test_one_bad_score_costs_that_score_alone(llama, tmp_path, field):
    def mine(model, attribution):
        bad = {"steps": {0: math.nan}, "curve": torch.tensor([math.inf])}[field]
        return ma.Score(metric="mine", method="", value=1.0, higher_is_better=True, **{field: bad})

    run = ma.run(llama, TEXTS, methods=ma.Random(), metrics=[mine, ma.Deletion()], out=tmp_path)
    assert run.summary()[["n", "failed"]].to_numpy().tolist() == [[0, 4], [4, 0]]
    assert run.failures()["reason"].str.contains(f"NaN or an infinity in `{field}`").all()


def test_a_run_with_no_success_raises_and_claims_nothing(llama, tmp_path):
    with pytest.raises(ma.MechattrError, match="Nothing succeeded. Row 0"):
        ma.run(llama, TEXTS, methods=ma.Random(), task=ma.Task(max_tokens=5000), out=tmp_path)
    assert len(ma.Run(tmp_path).failures()) == 4
    assert ma.run(llama, TEXTS[:2], methods=ma.Uniform(), out=tmp_path).failures().empty


def test_half_of_a_character_fails_its_row_alone(llama, tmp_path):
    def loud(model, example):
        if "hot" in example.prompt:
            raise ValueError("x\ud83d")
        return ma.Random()(model, example)

    rows = [{"id": "x\ud83d", "text": "cat"}, {"text": "x\ud83d"}, {"text": "hot"}, {"text": "dog"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = ma.run(llama, tmp_path / "a.jsonl", methods=loud, out=tmp_path / "run")
    reasons = run.failures().set_index("row")["reason"]
    assert reasons.str.contains("half of a character").tolist() == [True, True, False]
    assert reasons[2] == r"ValueError: x\ud83d"
    assert run.attributions(3)


@pytest.mark.slow
def test_a_damaged_header_and_a_stray_file_are_named(llama, tmp_path):
    def both_refuse(message):
        with pytest.raises(ma.MechattrError, match=message):
            ma.run(llama, TEXTS, methods=ma.Random(), out=tmp_path)
        with pytest.raises(ma.MechattrError, match=message):
            ma.Run(tmp_path).frame()

    ma.run(llama, TEXTS, methods=ma.Random(), out=tmp_path)
    (tmp_path / "rows" / "20261226.json").write_text("{}")
    both_refuse("20261226.json is no row of this run")
    header = json.loads((tmp_path / "run.json").read_bytes())
    (tmp_path / "run.json").write_text(json.dumps(header | {"model": {}}))
    both_refuse("run.json is damaged")


def test_scores_after_their_target_leave_a_stored_flag(llama, tmp_path):
    def everywhere(model, example):
        return ma.Attribution(example, torch.ones_like(ma.Uniform()(model, example).scores))

    run = ma.run(llama, TEXTS, methods=everywhere, task=ma.Task(target=" cat dog"), out=tmp_path)
    for row in range(4):
        (flag,) = run.attributions(row)["everywhere"].flags
        assert "after their target were set to 0" in flag
    assert "after their target" in run.report().to_html()


def test_a_warning_about_the_question_is_passed_on(gpt2, tmp_path):
    with pytest.warns(ma.MechattrWarning, match="space"):
        ma.run(gpt2, ["The sky is "], methods=ma.Random(), out=tmp_path)


def test_a_report_says_that_a_run_is_unfinished(llama, tmp_path):
    run = ma.run(llama, TEXTS, methods=ma.Random(), metrics=ma.Deletion(), out=tmp_path)
    assert "unfinished" not in run.report().to_html()
    (tmp_path / "rows" / "000003.json").unlink()
    assert "unfinished: it has 3 of its 4 rows" in ma.Run(tmp_path).report().to_html()


@pytest.mark.parametrize("damage", [lambda x: x.pop("scores"), lambda x: x["scores"].pop()])
def test_a_row_whose_attribution_is_damaged_is_computed_again(llama, tmp_path, damage):
    settings = {"methods": ma.Random(), "metrics": ma.Deletion(), "out": tmp_path}
    whole = ma.run(llama, TEXTS, **settings).attributions(1)["Random"].scores
    file = tmp_path / "rows" / "000001.json"
    damage((content := json.loads(file.read_bytes()))["methods"]["Random"]["attribution"])
    file.write_text(json.dumps(content))
    with pytest.warns(ma.MechattrWarning, match="000001.json is damaged"):
        assert "Failures" in ma.Run(tmp_path).report().to_html()
    with pytest.warns(ma.MechattrWarning, match="000001.json is damaged"):
        assert ma.run(llama, TEXTS, **settings).attributions(1)["Random"].scores.equal(whole)


def test_a_setting_that_a_short_probe_cannot_show_is_another_model(tmp_path):
    def run(window=40, bos=True):
        model = tiny.wrap(tiny.plain("mistral", sliding_window=window), "mistral")
        model.hooked.cfg.default_prepend_bos, model.hooked.cfg.markers = bos, []
        ma.run(model, TEXTS[:1], methods=ma.Uniform(), metrics=[], out=tmp_path)

    run()
    run()
    for change in ({"window": 50}, {"bos": False}):
        with pytest.raises(ma.MechattrError, match="another model.*(window|first tokens)"):
            run(**change)
