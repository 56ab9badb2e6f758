import dataclasses
import json
import shutil
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

import mechattr as ma
from mechattr.runs.summary import interval
from tests import tiny
from tests.runs.helpers import ROOT, SETTINGS, TEXTS, nearly, stored


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    ma.run(tiny.model("llama"), TEXTS, out=folder, **SETTINGS)
    return folder


def test_a_run_stores_what_the_library_computes(llama, tmp_path):
    state = torch.get_rng_state()
    run = ma.run(llama, iter(TEXTS), methods=[ma.Saliency()], metrics=[ma.Deletion()], out=tmp_path)
    attributions = [ma.Saliency()(llama, llama.generate(text, 4)) for text in TEXTS]
    values = np.array(
        [[ma.Deletion()(llama, x).value for x in (a, a.shuffled())] for a in attributions]
    )
    assert run.frame()["value"].tolist() == pytest.approx(values.flatten())
    assert run.attributions(2)["Saliency"].scores.equal(attributions[2].scores)
    [line] = run.summary().to_dict("records")
    assert (line["mean"], line["gain"]) == pytest.approx(
        (values[:, 0].mean(), np.diff(values).mean())
    )
    assert (line["n"], line["undefined"], line["failed"]) == (4, 0, 0)
    assert torch.get_rng_state().equal(state)


def test_a_rows_result_does_not_depend_on_its_neighbours(llama, unbroken, tmp_path):
    ma.run(llama, TEXTS[::-1], out=tmp_path, **SETTINGS)
    assert [row["methods"] for row in stored(tmp_path)[::-1]] == [
        nearly(row["methods"]) for row in stored(unbroken)
    ]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_result(llama, unbroken, tmp_path):
    script = f"""
import os, signal, torch, mechattr as ma
from tests import tiny
from tests.runs.helpers import SETTINGS, TEXTS
torch.set_num_threads({torch.get_num_threads()})
def rows():
    yield from TEXTS[:2]
    os.kill(os.getpid(), signal.SIGKILL)
ma.run(tiny.model("llama"), rows(), out={str(tmp_path)!r}, **SETTINGS)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == -signal.SIGKILL
    torn = tmp_path / "rows" / "000001.json"
    torn.write_bytes(torn.read_bytes()[:100])
    (tmp_path / "rows" / ".mechattr-1.part").write_text("{")
    with pytest.warns(ma.MechattrWarning, match="damaged"):
        assert ma.Run(tmp_path).failures()["row"].tolist() == [1]
    with pytest.warns(ma.MechattrWarning, match="damaged"):
        ma.run(llama, TEXTS, out=tmp_path, **SETTINGS)
    assert stored(tmp_path) == nearly(stored(unbroken))


def test_a_full_disk_stops_the_run_and_loses_nothing(llama, unbroken, tmp_path, monkeypatch):
    write = Path.write_bytes

    def until_row_2(path, text):
        if b'"row":2' in text:
            write(path, text[:50])
            raise OSError(28, "No space left on device")
        return write(path, text)

    with monkeypatch.context() as patched:
        patched.setattr(Path, "write_bytes", until_row_2)
        with pytest.raises(ma.MechattrError, match="No space left"):
            ma.run(llama, TEXTS, out=tmp_path, **SETTINGS)
    assert stored(tmp_path) == nearly(stored(unbroken)[:2])
    ma.run(llama, TEXTS, out=tmp_path, **SETTINGS)
    assert stored(tmp_path) == nearly(stored(unbroken))


@pytest.mark.slow
def test_a_thousand_prompts_stream_through_and_none_is_kept(llama, tmp_path):
    alive = weakref.WeakSet()

    def examples():
        one = llama.example("a dull film")
        for row in range(1000):
            assert len(alive) <= 2
            assert not row or (tmp_path / "rows" / f"{row - 1:06}.json").exists()
            alive.add(example := dataclasses.replace(one, id=str(row)))
            yield example

    run = ma.run(llama, examples(), methods=[ma.Uniform()], metrics=[], out=tmp_path)
    assert run.attributions(999)["Uniform"].example.id == "999"


def test_adding_computes_only_what_is_missing(llama, unbroken, tmp_path):
    methods, metrics, usage = SETTINGS["methods"], SETTINGS["metrics"], llama.usage
    ma.run(
        llama,
        TEXTS,
        out=tmp_path,
        limit=3,
        controls=(),
        **SETTINGS | {"methods": methods[:1], "metrics": metrics[1:]},
    )
    assert ma.Run(tmp_path).frame()["shuffled"].tolist() == [False] * 3
    ma.run(llama, TEXTS, out=tmp_path, **SETTINGS | {"metrics": metrics[1:]})
    backward = usage.backward
    ma.run(llama, TEXTS, out=tmp_path, **SETTINGS)
    assert usage.backward == backward
    assert stored(tmp_path) == nearly(stored(unbroken))
    forward = usage.forward
    ma.run(llama, TEXTS, out=tmp_path, **SETTINGS)
    assert usage.forward == forward + 1  # The probe.


def test_what_does_not_belong_in_a_folder_is_refused(llama, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")

    def refused(message, model=llama, rows=TEXTS, **changes):
        with pytest.raises(ma.MechattrError, match=message):
            ma.run(model, rows, **SETTINGS | {"out": folder} | changes)

    def second_writer():
        refused("Another run is writing")
        yield from TEXTS

    refused("max_tokens=2, not 3", task=ma.Task(max_tokens=3, temperature=0.8))
    refused("another model", tiny.model("qwen2"))
    refused("another model", llama.under(ma.ablate(ma.Site("z", layers=0, heads=0))))
    with llama.hooked.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: 0 * x)]):
        refused("another model")
    refused("Row 1 is not the one stored", rows=[TEXTS[0], "a cat"])
    refused("holds other files", out=tmp_path)
    refused("same name", methods=[lambda m, e: 0, lambda m, e: 1])
    refused("not a method", methods=[ma.GradELLM])
    refused("no examples", rows=[])
    ma.run(llama, second_writer(), out=folder, **SETTINGS)
    assert stored(folder) == nearly(stored(unbroken))


def test_bad_rows_are_recorded_and_the_rest_go_on(llama, tmp_path):
    def picky(model, example):
        return 1 / 0 if "dull" in example.prompt else ma.Saliency()(model, example)

    rows = ["a good film", "", " cat" * 99, {"id": "007", "text": "a dull film"}, "one two"]
    run = ma.run(
        llama,
        rows,
        methods=[picky, ma.Uniform()],
        metrics=[ma.Insertion(), ma.AUPRC()],
        out=tmp_path,
    )
    failures = run.failures().query("metric == ''")
    assert failures["row"].tolist() == [1, 2, 3]
    assert failures["reason"].str.contains("is empty|100 tokens|ZeroDivisionError").all()
    assert failures["id"].iloc[-1] == "007"
    assert run.summary()[["n", "failed"]].to_numpy().tolist() == [[2, 3], [0, 5], [3, 2], [0, 5]]


def test_undefined_scores_are_counted_and_methods_can_be_judged(llama, tmp_path):
    deaf = llama.under(ma.ablate("embed"))
    metrics = {"soft": ma.SoftNC(draws=1), "cost": ma.Cost(runs=1), "mine": lambda m, a: 1.5}
    summary = ma.run(
        lambda: deaf, TEXTS, methods=[ma.Random()], metrics=metrics, out=tmp_path
    ).summary()
    assert summary[["n", "undefined", "failed"]].to_numpy().tolist() == [
        [0, 4, 0],
        [4, 0, 0],
        [4, 0, 0],
    ]
    assert summary["mean"].iloc[2] == 1.5


@pytest.mark.parametrize("chat", [False, True])
def test_a_template_marks_what_is_explained(llama, tmp_path, chat):
    task = ma.Task(
        template=" Note: {Text:explain}\nPick A or B:",
        target=" {answer}",
        gold_column="why",
        chat=chat,
    )
    rows = pd.DataFrame(
        {"text": ["a dull film"] * 2, "answer": ["B", "A"], "why": [[[2, 6]], "dull"]}
    )
    run = ma.run(llama, rows, methods=[ma.Occlusion()], task=task, out=tmp_path)
    for row, answer in enumerate("BA"):
        [attribution] = run.attributions(row).values()
        example = attribution.example
        scored = [
            label
            for label, score in zip(example.labels, attribution.scores[0], strict=True)
            if score
        ]
        assert (scored, example.output) == ([" a", " dull", " film"], f" {answer}")
        assert [example.labels[position] for position in example.gold] == [" dull"]
        assert ("<|turn|>" in example.text) == chat


def test_a_classifier_takes_its_label_from_a_column(bert, tmp_path):
    rows = [{"text": "a dull film", "label": 0}, bert.example("good food", "positive")]
    run = ma.run(bert, rows, methods=[ma.Rollout()], task=ma.Task(target="{label}"), out=tmp_path)
    assert [run.attributions(row)["Rollout"].example.output for row in (0, 1)] == [
        "negative",
        "positive",
    ]


def test_an_interval_is_the_normal_one_on_a_large_sample():
    sample = np.random.default_rng(1).normal(size=400)
    mean, low, high = interval(sample)
    # With 1,000 resamples the width varies by 3%. A 90% interval would be 16% narrower.
    assert high - low == pytest.approx(2 * 1.96 * scipy.stats.sem(sample), rel=0.08)
    assert (mean, (low + high) / 2) == pytest.approx((sample.mean(),) * 2, abs=0.01)


def test_version_1_opens_whole_and_a_newer_one_is_refused(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "run-v1", tmp_path / "run")
    run = ma.Run(folder)
    assert run.frame()[["row", "shuffled"]].to_numpy().tolist() == [[0, False], [0, True]]
    assert run.frame()["value"].tolist() == [0.25, 0.25]
    assert run.attributions(0)["Uniform"].labels == ["<s>", "The", " sky", " is", " blue"]
    assert run.failures()["reason"].tolist() == ["The column 'text' is empty."]
    header = json.loads((folder / "run.json").read_bytes())
    for content, message in [
        (json.dumps(header | {"version": 4}), "version 4, newer"),
        ("{", "damaged"),
    ]:
        (folder / "run.json").write_text(content)
        with pytest.raises(ma.MechattrError, match=message):
            ma.Run(folder)


def test_csv_cells_stay_text(llama, tmp_path):
    run = ma.run(
        llama, TEXTS, methods={"=1+1": ma.Random()}, metrics=[ma.Deletion()], out=tmp_path / "run"
    )
    run.write_csv(tmp_path / "a.csv")
    table = pd.read_csv(tmp_path / "a.csv")
    assert table["method"].tolist() == ["'=1+1"]
    assert table["gain"].tolist() == pytest.approx(run.summary()["gain"].tolist())


def test_wrong_answers_can_count_as_zero(bert, tmp_path):
    texts = ["a dull film", "good food", "one two three"]
    said = [bert.example(text) for text in texts]
    labels = [said[0].output.upper(), said[1].targets[0], (said[2].targets[0] + 1) % 3]
    rows = pd.DataFrame({"text": texts, "y": labels})
    metrics, task = [ma.Insertion(), ma.Deletion()], ma.Task(label="{y}")
    run = ma.run(bert, rows, methods=[ma.Random()], metrics=metrics, task=task, out=tmp_path)
    own = run.frame().query("not shuffled").pivot(index="row", columns="metric")
    assert own["correct", "Deletion"].tolist() == [True, True, False]
    assert ma.Run(tmp_path, wrong="zero").summary()["mean"].tolist() == pytest.approx(
        [own["value", "Insertion"][:2].sum() / 3, own["value", "Deletion"].mean()]
    )


def test_a_reply_begins_the_answer_and_a_label_judges_it(llama, unbroken, tmp_path):
    chat = [{"role": "user", "content": "a dull film"}, {"role": "assistant", "content": "The"}]
    expected = llama.generate(chat, 3)
    rows = [{"text": "a dull film", "y": y} for y in (expected.output, "zebra")]
    task = ma.Task(chat=True, reply="The", label="{y}", max_tokens=3)
    settings = {"methods": [ma.Random()], "metrics": [ma.Cost(runs=1)], "task": task}
    run = ma.run(llama, rows, out=tmp_path, **settings)
    example = run.attributions(0)["Random"].example
    assert example.tokens.equal(expected.tokens)
    assert example.user_text.equal(expected.user_text)
    assert run.frame()["correct"].tolist() == [True, False]
    assert "<summary>0: a dull film → " in run.report().to_html()
    with pytest.raises(ma.MechattrError, match="does not know which answers are wrong"):
        ma.Run(unbroken, wrong="zero")


def test_pooling_takes_one_mean_over_all_steps(llama, tmp_path):
    rows = [llama.example("The sky", target) for target in (" is", " is blue and green")]
    run = ma.run(llama, rows, methods=[ma.Random()], metrics=[ma.Deletion()], out=tmp_path)
    steps = [x for row in run.frame().query("not shuffled")["steps"] for x in row.values()]
    assert len(steps) == 5
    assert ma.Run(tmp_path, pooled=True).summary()["mean"][0] == pytest.approx(np.mean(steps))
    assert run.summary()["mean"][0] == pytest.approx((steps[0] + np.mean(steps[1:])) / 2)


def test_ids_take_a_fixed_target_and_refuse_columns(llama):
    assert ma.Task(target=" blue").request([5, 6]).target == " blue"
    for task in (ma.Task(target="{y}"), ma.Task(template="{text}!"), ma.Task(chat=True, reply="A")):
        with pytest.raises(ma.MechattrError, match="has no columns"):
            task.request([5, 6])


def test_a_batch_that_fails_is_done_in_parts_and_says_so(llama, tmp_path):
    class OneAtATime:
        def many(self, model, examples):
            raise ValueError("no batches")

        def __call__(self, model, example):
            return ma.Uniform()(model, example)

    task = ma.Task(max_tokens=1)
    with pytest.warns(ma.MechattrWarning, match="done in parts.*ValueError: no batches"):
        run = ma.run(llama, TEXTS * 3, methods=OneAtATime(), metrics=[], out=tmp_path, task=task)
    assert run.failures().empty
    assert all(run.attributions(row) for row in range(3 * len(TEXTS)))


def test_a_soft_metrics_control_in_a_run_is_that_of_many_shuffles(llama, tmp_path):
    class Unseeded(ma.SoftNC):
        """A run would give it another seed for each example."""

        def __post_init__(self):
            object.__setattr__(self, "seed", 0)

    metric = Unseeded(draws=4)
    run = ma.run(llama, TEXTS[:1], methods=ma.Saliency(), metrics=metric, out=tmp_path)
    (attribution,) = run.attributions(0).values()
    (stored,) = run.frame().query("shuffled")["value"]
    assert stored == pytest.approx(metric.control(llama, attribution).value, abs=1e-5)
