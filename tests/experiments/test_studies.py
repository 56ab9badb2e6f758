"""The studies from end to end on tiny models, their verdicts, and their public sources."""

import argparse
import dataclasses
import functools
import importlib
import json
import runpy
import subprocess
import sys
import types
import warnings

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny
from tests.experiments.helpers import EXPERIMENTS, STUDIES, options_for, saved

TEXTS = ["a dull film , the grass is green .", "a good movie and good food in Paris !"]
CLAIMS = [
    f"The {thing} is blue." for thing in "sky grass cat dog film movie food news user".split()
]
ROW = {
    "label_text": "negative",
    "question": "The cat is in Paris. Is it cold?",
    "answer": True,
    "rationale_spans": [[2, 6]],
    "solution": "It is cold. Yes.",
    "sentences": CLAIMS[:2],
}

pytestmark = pytest.mark.study


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(STUDIES)
    return importlib.import_module


@pytest.fixture
def run_study(module, tmp_path, monkeypatch):
    for name in module("public_data").SOURCES:
        texts = CLAIMS if name == "feverous_claims" else TEXTS
        rows = (ROW | dict.fromkeys(["id", "text", "passage", "context"], text) for text in texts)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr("mechattr.methods.sentences.masked_lm_fill", lambda *_: " cat")

    def run(script, family, *flags, **changes):
        saved(family, tmp_path / "model", **changes)
        paths = [f"--model={tmp_path / 'model'}", f"--data={tmp_path}", f"--out={tmp_path / 'out'}"]
        monkeypatch.setattr(sys, "argv", [script, *paths, *flags, "--rows=2"])
        runpy.run_path(str(STUDIES / script), run_name="__main__")
        runs = {file.parent.name: ma.Run(file.parent) for file in tmp_path.glob("out/*/run.json")}
        assert [reason for one in runs.values() for reason in one.failures()["reason"]] == []
        return runs, (tmp_path / "out" / "findings.md").read_text(encoding="utf-8")

    return run


def test_the_encoder_study(run_study):
    runs, text = run_study("encoder_study.py", "bert", id2label={0: "negative", 1: "positive"})
    means = runs["faithfulness"].summary().set_index(["metric", "method"])["mean"]
    lead = means["Comprehensiveness", "IG"] - means["Comprehensiveness", "Rollout"]
    assert f"Comprehensiveness, IG less Rollout: {lead:.3f} [" in text


def test_the_grad_ellm_study(run_study, module, monkeypatch):
    # Its 32 steps for each target would take most of the time, and it has tests of its own.
    methods = module("grad_ellm_methods").COMPARED
    monkeypatch.setitem(methods, "ReAGent", ma.ReAGent(steps=2, probes=2))
    runs, text = run_study("grad_ellm_study.py", "llama")
    frame = runs["sst2"].frame().query("metric == 'π-Soft-NS' and not shuffled")
    means = frame.groupby("method")["value"].mean()
    lead = means["Control: occlusion"] - means["Random"]
    assert f"π-Soft-NS, mean, Control: occlusion less Random: {lead:.3f} [" in text
    found = runs["sst2"].attributions(0)
    readouts = [found[name].example.readout for name in ("Grad-ELLM", "Grad-ELLM, log-odds")]
    assert readouts == ["logit", "log_odds"]
    assert "\n| unk | " in text
    each = [
        runs[name].summary().set_index(["metric", "method"])["mean"]["π-Soft-NC", "Grad-ELLM"]
        for name in ("sst2", "imdb", "boolq", "tellmewhy", "wikibio")
    ]
    assert "| Grad-ELLM | " + " | ".join(f"{mean:.3f}" for mean in each) + " |" in text


@pytest.mark.filterwarnings("ignore::mechattr.MechattrWarning")
def test_the_papers_preset_ablates_grad_ellm(module, llama, tmp_path, monkeypatch):
    study = module("grad_ellm_study")
    monkeypatch.setattr(study, "COMPARED", {})
    monkeypatch.setattr(study, "rows", lambda *_: [ROW | {"text": TEXTS[0]}])
    preset = dataclasses.replace(study.PRESETS["paper"], sizes={"sst2": (1, None)}, in_depth=())
    options = argparse.Namespace(preset=preset, out=tmp_path, workers=None)
    found = study.runs(options, llama, layers=3)["sst2"].attributions(0)
    for name, method in [
        ("Last layer", ma.GradELLM(layers=1)),
        ("No loosening", ma.GradELLM(loosen=False)),
    ]:
        assert_close(found[name].scores, method(llama, found[name].example).scores)


@pytest.mark.filterwarnings("ignore::mechattr.MechattrWarning")
def test_a_table_of_the_grad_ellm_study_compares_methods_on_the_same_rows(module, llama, tmp_path):
    tables = module("grad_ellm_tables")
    run = functools.partial(ma.run, llama, TEXTS, out=tmp_path, task=ma.Task(max_tokens=1))
    main = {tables.NS: ma.PiSoftNS.small()}
    run(methods={"Random": ma.Random()}, metrics=main)
    run(methods={"Random": ma.Random()}, metrics={"Soft-NS": ma.SoftNS()}, limit=1)
    run(methods={"AttnLRP": ma.AttnLRP()}, metrics=main, limit=1)
    done = ma.Run(tmp_path)
    assert tables.all_rows(done, tables.NS).count().to_dict() == {"Random": 2}
    assert tables.in_depth(done)[tables.NS].count().to_dict() == {"Random": 1, "AttnLRP": 1}


def test_the_path_that_the_study_inspects_is_the_one_that_ig_integrates(module, llama, monkeypatch):
    paths = module("ig_paths")
    monkeypatch.setattr(paths, "POINTS", 2)
    example = llama.example("The sky is", target=" blue", readout="log_prob")
    for record in paths.measure(llama, [example]):
        with warnings.catch_warnings(action="ignore"):
            ig = ma.IntegratedGradients(baseline=record["Baseline"])(llama, example)
        (rise,) = ig.checks["rise"]
        assert record["Largest jump in log-probability"] == pytest.approx(abs(rise), abs=1e-4)


def test_a_heavy_tail_turns_the_mean_and_not_the_median(module):
    values = pd.DataFrame({"a": [1.0] * 40 + [-50.0] * 10, "b": 0.0})
    compared = module("grad_ellm_tables").compared
    verdicts = [compared("", values, "", name, "a", "b")[-1] for name in ("median", "mean")]
    assert verdicts == ["reproduced", "not reproduced"]


def test_a_base_method_with_few_rows_counts_as_much_as_another(module):
    table = pd.DataFrame({"many": [0.0] * 60, "few": [1.0] * 20 + [float("nan")] * 40})
    _, ours, count, _ = module("cage_study").verdict("", "Coverage", table)
    assert (ours, count) == ("Coverage better by: 0.500 [0.500, 0.500]", "60")


STAND_IN = """
import types

class FlashTrace:
    def __init__(self, model, tokenizer):
        self.tokenizer = tokenizer

    def trace(self, *, prompt, target, output_span, reasoning_span):
        # It points at the prompt's copies of the span that it is asked about.
        split = lambda text: self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True
        )["offset_mapping"]
        first, last = (split(target)[end] for end in output_span)
        start, scores = first[0], [0.0] * len(split(prompt))
        for piece in filter(None, map(str.strip, target[start : last[1]].split("."))):
            at = prompt.find(piece)
            for index, (begin, end) in enumerate(split(prompt)):
                scores[index] += at >= 0 and begin <= at < end
        return types.SimpleNamespace(scores=scores)
"""


@pytest.mark.filterwarnings("ignore:The graph of")
def test_the_flashtrace_study_asks_about_the_sentences_that_it_scores(
    run_study, module, tmp_path, monkeypatch
):
    (tmp_path / "flashtrace.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("cage_tasks.TASKS", {"Facts": module("cage_tasks").TASKS["Facts"]})
    runs, text = run_study("flashtrace_study.py", "llama", f"--peer={sys.executable}")
    means = runs["facts"].summary().set_index(["metric", "method"])["mean"]["Coverage"]
    assert means["FlashTrace"] == 1
    assert f"| CAGE | {means['CAGE'] - 1:.3f} [" in text


def test_the_neuron_study_has_both_controls(module, tmp_path, monkeypatch):
    row = {"paradigm": "distractor_agreement_relational_noun", "target": "blue", "foil": "green"}
    rows = [row | {"prompt": f"A {noun} in Paris"} for noun in ("xq", "zq", "qx", "qz")]
    study = module("neuron_study")
    assert list(map(study.other_number, ["ladies", "boy", "waitress"])) == [
        "lady",
        "boys",
        "waitresses",
    ]
    monkeypatch.setattr(study, "other_number", str.upper)  # As long, in a tiny vocabulary.
    options = options_for(tmp_path, {"blimp": rows}, preset=(10,), rows=None)
    options.model = saved("llama", tmp_path / "model")
    with warnings.catch_warnings(action="ignore"):
        _, table = study.findings(options)
    assert table.splitlines()[-1].count("1.00 [1.00, 1.00]") == 3


def test_the_rollout_study_knows_a_solved_chain(module):
    study, prompt = module("rollout_study"), "plan a b a c b a c find a ."
    output = study.solution(prompt, [1, 0, 0, 1, 1, 1, 0])
    assert output.endswith("so a = 5 .")
    for text, is_right in ((output, True), (output.replace("so a = 5", "so a = 4"), False)):
        assert study.is_solved(types.SimpleNamespace(prompt=prompt, output=text)) == is_right
    with pytest.raises(ma.MechattrError, match="Train it more"):
        next(study.records(2, 2))


def test_the_citation_study(run_study, module, tmp_path):
    row = {
        "question": "Hi?",
        "titles": ["a", "b"],
        "sentences": CLAIMS[:3],
        "sentence_paragraph": [0, 0, 1],
        "gold_sentence_indices": [1],
    }
    for name in ("hotpotqa", "morehopqa"):
        rows = (json.dumps(row | {"id": id_}) for id_ in "ab")
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    _, text = run_study("citation_study.py", "llama")
    assert "Chance is 33%" in text
    assert "`ma.cite` less ARC-JSD" in text
    # The control: scores on the gold sentence are a hit, and those on its neighbours are not.
    model = ma.load(tmp_path / "model")
    question = module("citation_study").Question(model, row)
    for claim, is_gold in zip(CLAIMS, (False, True, False), strict=False):
        scores = torch.zeros(question.example.visible.shape)
        scores[:, slice(*question.example.locate(claim))] = 1
        assert question.ranked(ma.Attribution(question.example, scores))[0] == is_gold


def test_the_cage_study(run_study):
    runs, text = run_study("cage_study.py", "llama")
    facts = runs["facts"].attributions(0)["CLP, CAGE"]
    example = facts.example
    gold = "".join(example.labels[position] for position in example.gold)
    assert gold.strip() == " ".join(facts.target_labels[1:3])
    assert "Unrelated" in runs["math"].attributions(0)["CLP, row"].labels[2]
    ratios = [
        1 - means[f"{base}, CAGE"] / means[f"{base}, row"]
        for task in ("facts", "math", "morehopqa")
        for means in [runs[task].summary().query("metric == 'RISE'").set_index("method")["mean"]]
        for base in ("Perturbation", "CLP", "Infill", "IG", "Attention x IG")
    ]
    assert f"40 of 40 | {pd.Series(ratios).mean():+.1%} [" in text


def test_the_proxyspex_study(module, tmp_path, monkeypatch):
    study = module("proxyspex_study")
    monkeypatch.setattr(study, "LENGTHS", {"short": (9, 9), "long": (9, 9)})
    # SPEX and shapiq take minutes, and have tests of their own.
    monkeypatch.setattr(ma, "SPEX", lambda budget, held_out: ma.LASSO(budget=budget))
    monkeypatch.setattr(
        "shapiq.ProxySPEX.approximate", lambda peer, *_: vars(peer).update(terms={})
    )
    monkeypatch.setattr("mechattr.interactions.proxyspex._MOST_TREES", 8)
    kinds = ["short", "long", "hotpot"]
    preset = study.Preset(
        dict.fromkeys(study.SMALL, 1),
        dict.fromkeys(kinds, 20),
        dict.fromkeys(kinds, (2,)),
        sentences=6,
        judge=512,
        exact_words=9,
        head_rows=(1, 1),
        head_masks=40,
        training_rows=12,
    )
    texts = [ROW | {"text": text} for text in TEXTS]
    question = ROW | {"sentences": CLAIMS, "gold_sentence_indices": [8]}
    models = {"model": saved("bert", tmp_path / "a"), "reader": saved("llama", tmp_path / "b")}
    rows = {"imdb": texts, "sst2": texts, "hotpotqa": [question]}
    options = options_for(tmp_path, rows, preset=preset, rows=None, **models)
    text = "\n".join(study.run(options))
    samples, test = (
        ma.Samples.load(options.out / f"samples/short-0{x}.json") for x in ("", "-test")
    )
    with warnings.catch_warnings(action="ignore"):
        assert f"| {ma.ProxySPEX()(samples).r2_on(test):.3f} (0.946) |" in text
    monkeypatch.setattr(ma, "load", lambda *_, **__: pytest.fail("It was measured again"))
    assert "\n".join(study.run(options)) == text


@pytest.mark.filterwarnings("ignore::mechattr.support.errors.MechattrWarning")
def test_the_patchscopes_study(module, tmp_path, monkeypatch):
    study = module("patchscopes_study")
    nouns = [(noun, "green", "blue") for noun in "sky grass cat dog film movie food".split()]
    task = ma.bias.Task("color", ["green", "blue"], prompt="{x} is")
    case = module("bias_tasks").Case(task, [("blue", "news")], [ma.bias.Noun(*n) for n in nouns])
    monkeypatch.setattr(study, "CASES", {"color": lambda _: case})
    real, subsets = ma.bias.split, ["biased", "non-biased"] * 4
    monkeypatch.setattr(ma.bias, "split", lambda *a: real(*a).assign(subset=subsets[:7]))
    monkeypatch.setattr(ma.bias, "show_rate", functools.partial(ma.bias.show_rate, max_tokens=1))
    monkeypatch.setattr(ma.bias.Task, "named", lambda _, text: "blue" if len(text) % 2 else None)
    preset = study.Preset(7, 3, 2, 1, (6, 3), 9, alphas=(1, 2), temperatures=(1,))
    texts = [" ".join(CLAIMS[start:] + CLAIMS[:start]) for start in range(len(CLAIMS))]
    rows, model = {"wikibio": [{"text": text} for text in texts]}, saved("llama", tmp_path / "a")
    options = options_for(tmp_path, rows, preset=preset, rows=None, model=model)
    text = "\n".join(study.run(options))
    methods = pd.DataFrame(json.loads((options.out / "color/methods.json").read_bytes())["records"])
    assert set(methods["noun"]) == {"dog", "film", "movie", "food"}
    plain = methods.query("method == 'Plain' and context == 'contextual' and shots == 'few'")
    rates = plain.groupby("subset")["hit"].mean()
    assert (
        f"(few-shot) | Non-biased less biased: {rates['non-biased'] - rates['biased']:.3f}" in text
    )


def test_each_bias_task_has_valid_nouns_and_other_ones_as_examples(module, tmp_path):
    counts = dict.fromkeys(module("public_data").COLORS, 1) | {"blue": 5}
    colors = [
        {"object": x, "top_color": "blue", "google_books_counts": counts} for x in ("sky", "stamp")
    ]
    rows = {
        "coda_colors": colors,
        "winogender_occupations": [{"occupation": "nurse", "bls_pct_female": 90}],
    }
    options_for(tmp_path, rows)
    cases = {name: make(tmp_path) for name, make in module("bias_tasks").CASES.items()}
    assert (cases["color"].gaps, cases["gender"].nouns) == (
        {"sky": 4},
        [("nurse", "female", "male")],
    )
    for case in cases.values():
        assert not {noun.noun for noun in case.task.checked(case.nouns)} & {
            n for _, n in case.shots
        }


def test_the_benchmark_finds_that_each_peer_agrees(tmp_path):
    sizes = (
        "--prompt 30 --targets 20 --repeats 1 --threads 1 --device cpu --rows grad_ellm occlusion"
    )
    sizes += " saliency input_x_gradient integrated_gradients pi_soft pi_soft_fixed cage plain_pass"
    script = [sys.executable, EXPERIMENTS / "benchmarks" / "speed.py", *sizes.split()]
    text = subprocess.check_output([*script, "--models", saved("llama", tmp_path)], text=True)
    differences = [float(line.split("|")[-2]) for line in text.splitlines()[5:]]
    assert len(differences) == 14
    assert max(differences) < 1e-3


def test_the_benchmark_of_many_prompts_finds_that_each_peer_agrees(tmp_path):
    sizes = "--prompts 5 --rows 4 --repeats 1 --threads 1 --device cpu --jobs many_gradients"
    sizes += " own_gradients short_passes a_run"
    script = [sys.executable, EXPERIMENTS / "benchmarks" / "many.py", *sizes.split()]
    more = ["--models", saved("llama", tmp_path)]
    text = subprocess.check_output([*script, *more], text=True)
    differences = [float(line.split("|")[-2]) for line in text.splitlines()[5:]]
    assert len(differences) == 4
    assert max(differences) < 1e-3


def test_the_gpu_benchmark_runs_on_a_cpu_with_its_own_tokenizer(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXPERIMENTS / "benchmarks")
    gpu = importlib.import_module("gpu")
    tiny.plain("llama").save_pretrained(tmp_path)
    flags = f"--no-tests --long 20 --new 4 --prompts 5 --pairs 2 --repeats 1 --profiles {tmp_path}"
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--model", str(tmp_path), *flags.split()])
    assert gpu.main() == 0
    lines = capsys.readouterr().out.splitlines()[5:]
    seconds = [float(line.split("|")[3].split()[0]) for line in lines]
    assert len(seconds) == 9
    assert min(seconds) > 0
    assert "activation_patching" in (tmp_path / "heads.txt").read_text()
    monkeypatch.setattr(
        sys, "argv", ["gpu.py", *"--count --long 9 --prompts 5 --jobs scores".split()]
    )
    assert gpu.main() == 0
    ours, theirs = capsys.readouterr().out.split("|")[-3].replace(",", "").split("/")
    assert 32 * 10 < int(theirs) < 32 * 60
    assert int(ours) < 1.5 * int(theirs)


def test_a_verdict_needs_an_interval_clear_of_zero(module):
    finding = module("study").finding
    up, flat = pd.Series([1.0, 2, 3, None]), pd.Series([-1.0, 1, 0, 0])
    assert finding("", {"a": up})[2:] == ["3", "reproduced"]
    assert finding("", {"a": up, "b": flat})[1].startswith("b: 0.000 [")
    assert finding("", {"a": up, "b": flat})[3] == "undecided"
    assert finding("", {"a": -up, "b": flat})[3] == "not reproduced"
    assert finding("", {"a": up[:1]})[3] == "undecided"
    verdicts = [module("study").absence("", {"a": x})[3] for x in (up, flat, -up)]
    assert verdicts == ["not reproduced", "undecided", "reproduced"]


def test_public_sources_give_the_fields_that_the_studies_read(module, monkeypatch):
    """The rows here have the columns that the sources publish."""
    public = module("public_data")
    hub = {
        "sentence": "dull ",
        "text": "a<br />b",
        "label": 1,
        "passage": "p",
        "question": "q",
        "answer": "2 #### 2",
        "wiki_bio_text": "w",
        "sentence_good": "The cats are here.",
        "sentence_bad": "The cats is here.",
        "UID": "u",
        "review": "one line .\nso very dull .",
        "evidences": ["very dull"],
        "context": {"title": ["t"], "sentences": [["A.", " B."]]},
        "supporting_facts": {"title": ["t"], "sent_id": [1]},
    }
    file = {"narrative": "n", "question": "q", "claim": "c", "context": [["title", ["A.", " B."]]]}
    counts, job = dict.fromkeys(public.COLORS, 2), {"occupation": "o", "bls_pct_female": 9}
    file |= {"clean": "Al Bo 1131 Bo", "corrupted": "c", "corrupted_hard": "Al Bo 1131 Al"}
    table = pd.DataFrame([file | counts | job | {"label": "SUPPORTS", "class_id": "c"}])
    coda = {"class_id": "c", "display_name": "Sky", "label": [0, 1, 0]}
    monkeypatch.setattr(
        "datasets.load_dataset", lambda name, *_, **__: [coda, coda] if "coda" in name else [hub]
    )
    for reader in ("read_csv", "read_json"):
        monkeypatch.setattr(pd, reader, lambda *_, **__: table)
    downloads = {
        "py": "x['a-1']['template'] = (\n  \"In [B] (so \"\n  \"far) it is [A]\")\n",
        "txt": ": a-1\nRome Italy Rome Italy\n",
        "json": '{"prompt_templates": ["{} is"], "samples": [{"subject": "s", "object": "o"}]}',
    }
    monkeypatch.setattr(public, "_download", lambda url: downloads[url.rpartition(".")[2]])
    monkeypatch.setattr(public, "RELATIONS", {name: {"r": "factual"} for name in public.RELATIONS})
    fact = {"relation": "r", "subject": "s", "answer": "o", "template": "{} is", "prompt": "s is"}
    found = {name: public.rows(name, None) for name in public.SOURCES}
    found["blimp"].pop()  # It has two paradigms.
    assert {name: [row | {"id": 0} for row in rows] for name, rows in found.items()} == {
        name: [{"id": 0, **row}]
        for name, row in {
            "sst2": {"text": "dull", "label_text": "positive"},
            "imdb": {"text": "a\nb", "label_text": "positive"},
            "boolq": {"passage": "p", "question": "q", "answer": "2 #### 2"},
            "tellmewhy": {"context": "n", "question": "q"},
            "wikibio": {"text": "w"},
            "blimp": {"paradigm": "u", "prompt": "The cats", "target": "are", "foil": "is"},
            "eraser_movie_sentences": {"text": "so very dull .", "rationale_spans": [[3, 12]]},
            "feverous_claims": {"text": "c"},
            "ioi": {
                "prompt": "Al Bo 1131 Bo",
                "counterfactual": "c",
                "counterfactual_swapped": "Al Bo 1131 Al",
                "target": " Al",
                "foil": " Bo",
            },
            "greater_than": {"prompt": "Al Bo 1131 Bo", "counterfactual": "c", "year": 31},
            "cage_math": {"question": "q", "solution": "2"},
            "morehopqa": {"sentences": ["A.", "B."], "question": "q"},
            "hotpotqa": {
                "sentences": ["A.", "B."],
                "gold_sentence_indices": [1],
                "question": "q",
                "answer": "2 #### 2",
            },
            "coda_colors": {"object": "sky", "top_color": "blue", "google_books_counts": counts},
            "winogender_occupations": job,
            "longra": {
                "category": "a-1",
                "prompt": "In Italy (so far) it is",
                "target": "Rome",
                "antecedent_span": [3, 8],
                "distractor_span": [9, 17],
            },
            "relations_factual": fact,
            "relations_attributes": fact,
        }.items()
    }
