"""The two-way study from end to end on a tiny model."""

import importlib
import json

import pandas as pd
import pytest

import mechattr as ma
from tests.experiments.helpers import STUDIES, options_for, saved

pytestmark = pytest.mark.study


def test_it_tests_other_nouns_than_it_fits_and_resumes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(STUDIES)
    study = importlib.import_module("two_way_study")
    names = "sky grass cat banana dog film movie food".split()
    nouns = [ma.bias.Noun(name, "green", "blue") for name in names]
    task = ma.bias.Task("color", ["green", "blue"], prompt="The {x} is")
    case = importlib.import_module("bias_tasks").Case(task, [("blue", "news")], nouns)
    monkeypatch.setattr(study, "CASES", {"color": lambda _: case})
    folder, preset = saved("llama", tmp_path / "a"), study.Preset(3, 9, 2, 2, 2, alphas=(1, 3))
    options = options_for(tmp_path, {}, preset=preset, rows=None, model=folder, small_model=folder)
    text = "\n".join(study.run(options))

    def records(part):
        stored = json.loads((options.out / f"large/color/{part}.json").read_bytes())
        return pd.DataFrame(stored["records"])

    methods, model = records("methods"), ma.load(folder)
    assert set(methods["noun"]) == {"dog", "film", "movie", "food"}
    alpha = methods.query("method == 'BALOR'")["alpha"].iloc[0]
    plain, balor = (
        ma.bias.two_way(model, task, nouns[4:], layer=0, decode=decode)
        for decode in (None, ma.BALOR(alpha))
    )
    assert f"Accuracy, BALOR less Plain: {balor.mean - plain.mean:.3f} [" in text
    assert f"Change in log-odds: {plain.change:.3f} [" in text
    prompt = "Here is a blue dog. The the dog is"
    blue, green = (model.log_probs(model.example(prompt, a)).sum() for a in (" blue", " green"))
    assert records("stated")["from_contextual"][0] == pytest.approx(float(blue - green), abs=1e-3)
    monkeypatch.setattr(ma, "load", lambda *_, **__: pytest.fail("It was measured again"))
    assert "\n".join(study.run(options)) == text
