"""The study of circuits: its protocol on GPT-2, and its tables on a tiny model."""

import argparse
import importlib
import itertools
import types

import pandas as pd
import pytest

import mechattr as ma
from tests import tiny
from tests.circuits import slow
from tests.experiments.helpers import STUDIES
from tests.real.conftest import pair

pytestmark = pytest.mark.study


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(STUDIES)
    return importlib.import_module("circuits_study")


def test_no_prompt_both_finds_and_tests_a_circuit(study):
    pairs = [types.SimpleNamespace(prompt=prompt) for prompt in "aabcbde"]
    finding, testing = study.halves(pairs, 100)
    assert [one.prompt for one in finding + testing] == list("abcd")


def test_the_tables_hold_the_scores_of_held_out_pairs(study, tmp_path):
    model = tiny.wrap(tiny.plain("gpt2"), "gpt2")
    first, *rest = slow.examples(model)
    options = argparse.Namespace(out=tmp_path, model="tiny")
    scores = ma.EAPIG(steps=5)(model, [first])
    curve = ma.faithfulness(model, scores.top(0), rest, curve=True)
    areas = study.areas_table(options, model, [first], rest)
    assert f"| EAP-IG | {curve.cpr:.2f} (1.85) | {curve.cmd:.2f} (0.03) |" in areas

    edges = study.edges_table(
        options, model, dict.fromkeys(["IOI", "Greater-than"], ([first], rest))
    )
    clean = model.score(rest).mean()
    assert f"| IOI | EAP-IG | {clean:.2f} (3.81) |" in edges


@pytest.mark.real
@pytest.mark.filterwarnings("ignore::mechattr.support.errors.MechattrWarning")
def test_the_published_heads_keep_the_answer_and_their_controls_do_not(study):
    names = "Mary John Tom Anna Kate Paul James Alice".split()
    rows = [
        {
            "prompt": f"When {receiver} and {giver} went to the store, {giver} gave a drink to",
            "target": f" {receiver}",
            "foil": f" {giver}",
        }
        for receiver, giver in itertools.pairwise(names)
    ]
    model = pair("openai-community/gpt2")[1]
    means = pd.DataFrame(study.heads_records(model, rows, "")).mean()
    shares = means / means["model"]
    assert shares["The 26 heads"] > 0.5
    assert shares["26 random heads"] < 0.25
    assert shares["The same, with means that pool positions"] < 0.25
