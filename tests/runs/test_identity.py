"""A stored result is known by what made it, whatever it is called."""

import functools
import os
import subprocess
import sys
import threading

import pytest
import torch

import mechattr as ma
from mechattr.runs.identity import fingerprint
from mechattr.support.settings import describe
from tests import tiny
from tests.runs.helpers import ROOT, TEXTS, Scaled, defined, scaled, stored, things

TASK = ma.Task(target=" cat dog")


@pytest.fixture
def run(llama, tmp_path):
    def run(model=llama, rows=TEXTS[:1], methods=None, task=TASK, **settings):
        methods = methods or ma.Saliency()
        return ma.run(model, rows, methods=methods, task=task, out=tmp_path, **settings)

    return run


def closed_over(by):
    return lambda model, example: scaled(model, example, by)


METHODS = {
    "type": lambda n: [ma.GradELLM, ma.Occlusion][n](),
    "setting": lambda n: ma.Random(seed=n),
    "closure": lambda n: closed_over(1 + n),
    "tensor": lambda n: closed_over(torch.tensor(1.0 + n)),
    "partial": lambda n: functools.partial(scaled, by=1 + n),
    "attribute": lambda n: Scaled(1 + n),
    "bound method": lambda n: Scaled(1 + n).__call__,
    "code": lambda n: defined(f"def f(m, e): return scaled(m, e, 3 {'+*'[n]} len(e.tokens))"),
    "default": lambda n: defined(f"def f(m, e, by={1 + n}): return scaled(m, e, by)"),
    "global": lambda n: defined("def f(m, e): return scaled(m, e, BY)", BY=1 + n),
    "helper": lambda n: defined(f"def g(): return {1 + n}\ndef f(m, e): return scaled(m, e, g())"),
}


@pytest.mark.parametrize("make", METHODS.values(), ids=METHODS)
def test_another_method_under_the_same_name_is_refused(run, tmp_path, make):
    run(methods={"g": make(0)})
    before = stored(tmp_path)
    with pytest.raises(ma.MechattrError, match=r"not the method g .* They differ in"):
        run(methods={"g": make(1)})
    run(methods={"g": make(0)}, rows=TEXTS[:2])
    assert stored(tmp_path)[:-1] == before


def test_another_metric_or_readout_under_the_same_name_is_refused(run):
    def task(column):
        return ma.Task(target=" cat", readout=lambda logits: logits[..., column])

    run(metrics={"m": ma.Deletion(follow="readout")}, task=task(0))
    with pytest.raises(ma.MechattrError, match="not the metric m"):
        run(metrics={"m": ma.Insertion(follow="readout")}, task=task(0))
    with pytest.raises(ma.MechattrError, match="not the readout"):
        run(task=task(1))


def test_comments_and_a_functions_place_change_nothing(run):
    run(methods=defined("def f(m, e): return scaled(m, e)"))
    again = defined('\n\ndef f(m, e):\n    """Doc."""\n    # Why.\n    return scaled(m, e)')
    assert run(methods=again, rows=TEXTS[:2]).attributions(1)


def test_a_method_that_never_succeeded_can_be_put_right(run):
    assert len(run(methods={"a": ma.Random(), "g": closed_over("x")}).failures()) == 1
    assert run(methods={"a": ma.Random(), "g": closed_over(2)}).failures().empty


def test_what_cannot_be_identified_is_refused_on_resuming(run):
    lock = threading.Lock()

    def method(model, example):
        with lock:
            return scaled(model, example)

    run(methods=method)
    with pytest.raises(ma.MechattrError, match=r"Cannot tell .* cannot be compared \(lock\)"):
        run(methods=method)


def test_what_a_function_keeps_as_it_runs_is_no_setting(run):
    source = "seen = []\ndef f(m, e):\n    seen.append(1)\n    return scaled(m, e)"
    method = defined(source)
    run(methods=method)
    run(methods=method, rows=TEXTS[:2])
    assert run(methods=defined(source), rows=TEXTS[:3]).attributions(2)


EDITS = {
    "head": lambda n: ma.ablate(ma.Site("z", layers=2, heads=n)),
    "position past the probe": lambda n: ma.ablate(ma.Site("z", layers=n, positions=40)),
    "target": lambda n: ma.ablate(ma.Site("z", layers=n, positions="target")),
    "tensor": lambda n: ma.steer(ma.Site("resid_pre", layers=1), torch.full([32], 1e-6 * (1 + n))),
    "function": lambda n: ma.Site("z", layers=1).edit(lambda x: x + 1e-9 * n),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_other_edits_are_refused_whatever_their_logits(run, edit, dtype):
    model, rows = tiny.model("llama", dtype), ["cat" + " cat" * 44]
    run(model.under(edit(0)), rows)
    with pytest.raises(ma.MechattrError, match=r"not the edited model|another model"):
        run(model.under(edit(1)), rows)
    assert run(model.under(edit(0)), rows).failures().empty


def test_a_weight_that_the_probe_never_meets_makes_another_model(run):
    weights = tiny.plain("gpt2")
    run(tiny.wrap(weights, "gpt2"))
    weights.transformer.wpe.weight.data[-1] += 1
    with pytest.raises(ma.MechattrError, match="differs in its weights"):
        run(tiny.wrap(weights, "gpt2"))


@pytest.mark.slow
def test_names_and_digests_are_the_same_in_another_process():
    script = """
from mechattr.runs.identity import fingerprint
from mechattr.support.settings import describe
from tests.runs.helpers import things
print([describe(things()[0]), *map(fingerprint, things())])
"""
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment)
    assert printed.decode().strip() == str([describe(things()[0]), *map(fingerprint, things())])
    assert describe(things()[0]) == "InputStability(edits=(shout,))"
