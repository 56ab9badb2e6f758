"""The rules of `docs/concepts.md` that import-linter cannot see."""

import ast
import sys
from pathlib import Path

import torch

import mechattr as ma
from tests import contract, tiny

pytestmark = contract.EXPECTED_DOUBTS
PACKAGE = Path(ma.__file__).parent


def test_only_the_runtime_and_the_gradient_rules_touch_the_adapter():
    def touches(file):
        nodes = ast.walk(ast.parse(file.read_bytes()))
        return any(isinstance(node, ast.Attribute) and node.attr == "adapter" for node in nodes)

    found = {file.relative_to(PACKAGE).parts for file in PACKAGE.rglob("*.py") if touches(file)}
    assert {parts for parts in found if parts[0] != "runtime"} == {("interventions", "rules.py")}


def callers():
    frame = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_filename.startswith(str(PACKAGE)):
            yield frame.f_code.co_name


def test_no_pass_runs_in_a_constructor_or_a_plan(gpt2, monkeypatch):
    """A shortcut's trial may, as it runs once for a model, wherever it is first needed."""
    stacks, forward = [], gpt2.adapter.forward

    def noted(*arguments):
        stacks.append(set(callers()))
        return forward(*arguments)

    monkeypatch.setattr(gpt2.adapter, "forward", noted)
    example = tiny.example(gpt2, gold=["blue"])
    attribution = ma.Occlusion()(gpt2, example)
    for method in contract.METHODS:
        method(gpt2, example)
    ma.evaluate(gpt2, [attribution], contract.METRICS)
    ma.explain(gpt2, example, metrics=[ma.SoftNC(draws=2, follow="readout")])
    ma.logit_lens(gpt2, example)
    ma.patchscope(gpt2, "The sky is", prompt="It is {x} and", layer=0, max_tokens=2)
    ma.feature_game(gpt2, example, ma.Site("z", 0), ma.mean(gpt2, [example]))(torch.ones(1, 1))

    passes = [stack for stack in stacks if "why_not" not in stack]
    assert len(passes) > len(contract.METHODS)
    assert not set().union(*passes) & {"__init__", "__post_init__", "plan", "plan_control"}
