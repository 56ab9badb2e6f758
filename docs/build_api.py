"""Writes api.md from the docstrings of the public names: `python docs/build_api.py`."""

import dataclasses
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mechattr as ma
from mechattr.checking import Check
from mechattr.circuits.circuit import EdgeScores
from mechattr.circuits.faithfulness import Faithfulness
from mechattr.circuits.neuron_graph import NeuronTest
from mechattr.citations.result import Citation, Claim
from mechattr.explanations.explain import Explanation
from mechattr.explanations.verdict import Evidence, Finding, Verdict
from mechattr.features.coder import Fit
from mechattr.features.direction import Probe
from mechattr.features.profile import Hit, Profile
from mechattr.features.subspace import Interchange
from mechattr.games.components import FeatureGame, HeadGame
from mechattr.games.game import Index
from mechattr.lenses.lens import Lens
from mechattr.lenses.patchscope import Readings
from mechattr.methods.rollouts import Rollouts, Step
from mechattr.support.settings import Settings, describe
from mechattr.viz.page import View

RETURNED = [
    Check,
    Citation,
    Claim,
    EdgeScores,
    Explanation,
    Evidence,
    Faithfulness,
    FeatureGame,
    Finding,
    Fit,
    HeadGame,
    Hit,
    Index,
    Interchange,
    Lens,
    NeuronTest,
    Probe,
    Profile,
    Readings,
    Rollouts,
    Step,
    Verdict,
    View,
]
# The methods and properties that users call; the rest serve the package itself.
PUBLIC = set(
    """accuracy answer any_hit at attribution attributions banzhaf batches best_to_keep
    best_to_remove bottom by by_head by_layer by_span cage change check cmd control cpr
    differences draw edit embed energy entity_description error example examples extend
    failures faith_banzhaf faith_shapley feature features few_shot figures finding fit frame
    from_means gap generate gradients greedy grid heads hierarchy hits holds hooked influence
    inseq interval labels largest learn load log_probs logits lost many mobius normalised
    passed paths player_layers predict prefixed prompt prune published r2_on rank reading
    recommended record refit replacement report rouge_l save score second_hop settings shapley
    shapley_taylor shortcuts show shuffled site sites small strongest sum swapped
    sweep target_labels to_html to_networkx token_identity top under vector vectors view
    visible winners with_mask with_mode without write_csv write_html write_image write_mib
    write_neuronpedia""".split()
)
# Names that are public only in one class.
PUBLIC_IN = {"summary": "Run", "sources": "Graph", "of": "Circuit", "read": "Model"}


class _Shown(str):
    __repr__ = str.__str__


def signature(thing: Any) -> str:
    """With no annotations, and with defaults by name."""
    parameters = [
        p.replace(
            annotation=p.empty, default=p.default if p.default is p.empty else _default(p.default)
        )
        for p in inspect.signature(thing).parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(parameters))


def _default(value: Any) -> _Shown:
    text = describe(value)
    return _Shown(text if len(text) < 40 and " at 0x" not in text else "...")


def docstring(thing: Any) -> str:
    """Its own alone."""
    text = inspect.cleandoc(thing.__doc__ or "")
    return "" if text.startswith(f"{thing.__name__}(") else text  # A dataclass makes one up.


def bases(thing: Any) -> list[type]:
    """Those that describe settings which it inherits."""
    if not (inspect.isclass(thing) and issubclass(thing, Settings)):
        return []
    owners = (one for one in thing.__mro__[1:] if one is not Settings and issubclass(one, Settings))
    return [one for one in owners if docstring(one) and dataclasses.fields(one)]


def link(base: type) -> str:
    name = f"ma.{base.__name__}" if base.__name__ in ma.__all__ else base.__name__
    return f"[{name}](#{name.replace('.', '').lower()})"


def member_line(name: str, value: Any) -> str:
    called = signature(value) if callable(value) else ""
    return " ".join([f"- `.{name}{called}`", *(value.__doc__ or "").split()])


def entry(name: str, thing: Any, built: bool = True) -> Iterator[str]:
    yield f"### {name}"
    if not callable(thing):
        yield f"`{thing!r}`"
        return
    if built and not (inspect.isclass(thing) and issubclass(thing, Exception)):
        yield f"`{name}{signature(thing)}`"
    yield docstring(thing)
    if bases(thing):
        yield f"For its other settings, see {' and '.join(map(link, bases(thing)))}."
    members = inspect.getmembers(thing) if inspect.isclass(thing) else []
    yield "\n".join(
        member_line(member, value)
        for member, value in members
        if (inspect.isroutine(value) or isinstance(value, property))
        and getattr(getattr(value, "fget", value), "__module__", None) not in (None, "builtins")
        and (member in PUBLIC or PUBLIC_IN.get(member) == thing.__name__)
    )


def page() -> str:
    parts = ["# API reference", "Built from the docstrings by `python docs/build_api.py`."]
    for prefix, module in {"ma": ma, "ma.viz": ma.viz, "ma.bias": ma.bias}.items():
        parts.append(f"## {prefix}")
        for name in sorted(module.__all__, key=str.casefold):
            if not inspect.ismodule(thing := getattr(module, name)):
                parts += entry(f"{prefix}.{name}", thing)
    parts.append("## Settings that several classes share")
    shared = {base for name in ma.__all__ for base in bases(getattr(ma, name))}
    for base in sorted(shared, key=lambda one: one.__name__):
        if base.__name__ not in ma.__all__:
            parts += [f"### {base.__name__}", docstring(base)]
    parts.append("## Returned, and not built directly")
    parts += (part for kind in RETURNED for part in entry(kind.__name__, kind, built=False))
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
