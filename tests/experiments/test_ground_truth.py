"""The ground-truth study's measures, and the study from end to end on a tiny model."""

import importlib
import random
import re
import types

import pytest
import torch

import mechattr as ma
from tests import planted, tiny
from tests.experiments.helpers import STUDIES, options_for, saved

pytestmark = pytest.mark.study


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(STUDIES)
    return importlib.import_module


def test_words_are_ranked_by_signed_score_and_a_tie_is_no_hit(module, llama):
    example = llama.example(
        "The skyline is blue now", " B", gold=["skyline"], spans={"distractor": "blue"}
    )
    first, stop = example.locate("skyline")

    def truth(cause, blue):
        scores = torch.zeros(1, len(example.tokens))
        scores[0, first:stop] = cause / (stop - first)
        scores[0, example.spans["distractor"][0]] = blue
        return module("known_causes").truth(ma.Attribution(example, scores))

    assert stop - first > 1
    expected = {"hit": 1, "rank": 1, "beaten": 1, "chance": 0.2, "distractor": 0.75}
    assert truth(1, -3) == pytest.approx(expected)
    assert (truth(1, 2)["hit"], truth(1, 2)["rank"], truth(1, 2)["beaten"]) == (0, 2, 0.75)
    assert (truth(0, 0)["hit"], truth(0, 0)["rank"]) == (0, 5)


def test_a_row_is_kept_only_if_its_cause_decides_the_answer(module):
    causes, model = module("known_causes"), planted.case("gpt2")[0]
    rival = causes.Row("rival", "Facts", "g", "one two", "A", (0, 3))

    def confirmed(word, answer="B"):
        start = planted.TEXT.index(word)
        row = causes.Row("row", "Facts", "g", planted.TEXT, answer, (start, start + len(word)))
        return causes.is_confirmed(model, row, [row, rival])

    assert (confirmed("good"), confirmed("cat"), confirmed("good", "dog")) == (True, False, False)


def test_a_trained_shortcut_is_real_and_saliency_finds_it(module):
    # Occlusion can miss it: with its plant masked, the model may guess the same class.
    methods = {("Saliency", "log_odds"): ma.Saliency(), ("Uniform", "log_odds"): ma.Uniform()}
    shortcuts = module("planted_shortcuts")
    with torch.random.fork_rng():
        records = list(shortcuts.measure("One token", 0, 150, 4, methods))
    assert records[0]["accuracy"] > 0.98 > 0.6 > records[0]["accuracy without"]
    assert [record["precision"] for record in records] == [1, 0] * 4
    recall = shortcuts.recall(random.Random(0))
    key, value, asked = (recall.words[position] for position in recall.cause)
    assert (key, value) == (asked, shortcuts.WORDS[recall.answer])


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::scipy.stats.DegenerateDataWarning")
def test_the_study_chooses_on_one_half_and_reports_the_other(module, tmp_path, monkeypatch):
    study, causes = module("ground_truth_study"), module("known_causes")
    monkeypatch.setattr(causes, "is_confirmed", lambda *_: True)  # A random model knows no fact.
    monkeypatch.setattr(causes, "DECOYS", ("Hi.",))
    words = "sky grass cat dog film movie food news".split()
    fact = {"relation": "country_language", "answer": "blue", "template": "The {} is now"}
    facts = [fact | {"id": w, "subject": w, "prompt": f"The {w} is now"} for w in words]
    analogy = {"category": "c", "target": "B", "antecedent_span": [0, 3], "distractor_span": [4, 9]}
    tables = {
        "longra": [analogy | {"id": f"a-{w}", "prompt": f"{w[:3]} (one) is"} for w in words],
        "relations_factual": facts[:1],
        "relations_attributes": facts,
        "cage_math": [
            {"id": w, "question": f"The {w} is blue. Is it?", "solution": "It is <<1=1>>one. Yes."}
            for w in words
        ],
    }
    name, ones = saved("llama", tmp_path / "model"), (1, 1, 1)
    preset = study.Preset(2, ones, ones, ones, ones, ones, 3, None, 1, 2, 1)
    options = options_for(
        tmp_path, tables, preset=preset, rows=None, model=name, second=name, only=None
    )
    with torch.random.fork_rng():
        text = "\n".join(study.run(options))
    measured = study.Study(options)
    chosen_on, reported = (
        set(measured.records(part, [name])["row"]) for part in ("settings", "methods")
    )
    assert len(reported) == 6
    assert not chosen_on & reported
    assert "| Known cause | log_odds | 100% [100%, 100%] |" in text
    assert "No model learned its shortcut" in text


def test_a_word_is_a_classifiers_cause_only_if_it_alone_flips_the_class(module, tmp_path):
    class CountsPraise:
        def example(self, text):
            return types.SimpleNamespace(targets=text.count("good") + text.count("great") > 0)

    texts = [
        "It is a good film.",
        "It is good and it is great.",
        "It is bad, just terrible.",
    ]
    tables = {"sst2": [{"text": text} for text in texts], "eraser_movie_sentences": [], "imdb": []}
    options, half = options_for(tmp_path, tables), module("known_causes").half_of("good")
    (row,) = module("classifier_causes").confirmed(CountsPraise(), options, "Reviews", half)
    assert (row.text, row.text[slice(*row.cause)]) == (texts[0], "good")


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::scipy.stats.DegenerateDataWarning")
def test_the_classifier_study_chooses_a_signed_method(module, tmp_path, monkeypatch):
    study, causes = module("classifier_study"), module("classifier_causes")

    def confirmed(model, options, task, half):
        word = "good" if half == "choose" else "dull"
        return [causes.Row(task, f"a {word} {thing}", (2, 6), half) for thing in ("film", "movie")]

    monkeypatch.setattr(causes, "confirmed", confirmed)
    monkeypatch.setattr(study, "SHORTCUTS", ["One token"])
    name, preset = saved("bert", tmp_path / "model"), study.Preset(2, 1, 150, 2)
    with torch.random.fork_rng():
        text = "\n".join(study.run(options_for(tmp_path, {}, preset=preset, rows=None, model=name)))
    assert text.count("| Known cause | 100% |") == 2
    assert text.rpartition("Chosen: ")[2].rstrip(".") in study.SIGNED


def test_the_study_of_integrated_gradients_reports_the_default(module, tmp_path, monkeypatch):
    study, causes = module("ig_study"), module("known_causes")
    words = "sky grass cat dog film movie food news".split()
    rows = [causes.Row(w, "Facts", "g", f"The {w} is", "blue", (4, 4 + len(w))) for w in words]
    monkeypatch.setattr(causes, "candidates", lambda _: rows)
    monkeypatch.setattr(causes, "is_confirmed", lambda *_: True)
    name = saved("llama", tmp_path / "model")
    options = options_for(tmp_path, {}, preset=1, rows=None, model=name, second=name)
    assert "| model | the default | 1.000 | 1.000 |" in "\n".join(study.run(options))


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::scipy.stats.DegenerateDataWarning")
def test_the_verdict_study_confirms_a_planted_cause(module, tmp_path, monkeypatch):
    study, causes = module("verdict_study"), module("known_causes")
    name = str(tiny.saved(planted.weights("gpt2"), "gpt2", tmp_path / "model"))
    rows = [
        causes.Row(f"{task}-{word}", task, "g", f"one two{word} six cat", "B", (7, 12), (0, 7))
        for task in causes.TASKS
        for word in (" good", " good.")
    ]
    monkeypatch.setattr(causes, "candidates", lambda _: rows)
    monkeypatch.setattr(causes, "is_confirmed", lambda *_: True)
    monkeypatch.setattr(study, "CHOOSE", rows[0].half)
    monkeypatch.setattr(study, "REPORT", rows[0].half)
    shortcuts = module("planted_shortcuts")
    monkeypatch.setattr(shortcuts, "SHORTCUTS", {"One token": shortcuts.one_token})
    preset = study.Preset((1, 1, 1), (2, 2, 2), 1, 3, 1, 150, 3)
    tables = {"feverous_claims": [{"text": "cat dog film"}]}
    options = options_for(
        tmp_path, tables, preset=preset, rows=None, model=name, second=name, only=None
    )
    with torch.random.fork_rng():
        reported = "\n".join(study.run(options)).partition("The half to report on")[2]
    assert "| The cause | 6 | 100% " in reported
    assert re.search(r"distractor's word \| 6 \| 0% .* \| 100% ", reported)
    assert "## Planted shortcuts" in reported
