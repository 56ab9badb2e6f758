"""How few neurons carry subject-verb agreement? (Arora et al., arXiv 2601.22594)

Pairs come from BLiMP, by changing the subject's number. Neurons are ranked on half of the subjects,
and tested on the others: the best stay, and every other neuron is patched from the counterfactual.
Random neurons from the same layers are the negative control, and all neurons the positive one.
"""

import argparse
import dataclasses
from collections.abc import Iterator
from typing import Any

import public_data
import study

import mechattr as ma

PRESETS = {"two-cores": (10, 30, 100, 300, 1000), "smoke": (10, 100)}


def other_number(noun: str) -> str:
    for ending, other in (("sses", "ss"), ("ss", "sses"), ("ies", "y"), ("s", ""), ("oy", "oys")):
        if noun.endswith(ending):
            return noun.removesuffix(ending) + other
    return noun[:-1] + "ies" if noun.endswith("y") else noun + "s"


def pairs_by_subject(model: Any, rows: list[public_data.Row]) -> dict[str, list[Any]]:
    """Both ways round, where the two prompts are as long and each verb is one token."""
    found: dict[str, list[Any]] = {}
    for row in rows:
        _, noun, rest = [*row["prompt"].split(" ", 2), "", ""][:3]
        if "relational_noun" not in row["paradigm"] and not rest.startswith(("who ", "that ")):
            continue
        nouns = noun, other_number(noun)
        prompts = [f"The {one} {rest}" for one in nouns]
        verbs = [" " + row[name].removesuffix("'t") for name in ("target", "foil")]
        tokenize = model.hooked.tokenizer.tokenize
        lengths = [len(tokenize(text)) for text in (*prompts, *verbs)]
        if lengths[0] == lengths[1] and lengths[2:] == [1, 1]:
            found.setdefault(min(nouns), []).extend(
                model.example(prompts[a], verbs[a], foil=verbs[b], counterfactual=prompts[b])
                for a, b in ((0, 1), (1, 0))
            )
    return found


def findings(options: argparse.Namespace) -> Iterator[str]:
    model, rows = ma.load(options.model), public_data.rows("blimp", options.data)
    rows = [row for row in rows if row["paradigm"].startswith("distractor_agreement")]
    subjects = list(pairs_by_subject(model, rows[: options.rows or 200]).values())
    finding, testing = ([pair for own in subjects[half::2] for pair in own] for half in (0, 1))
    scores = ma.attribution_patching(model, finding, "post", ["layer", "feature"])
    sizes, lines = dataclasses.replace(scores, scores=scores.scores.abs(), each=None), []
    for n in [*(n for n in options.preset if n < sizes.scores.numel()), None]:
        found = [
            ma.faithfulness(model, ranking.top(n) if n else "post", testing)
            for ranking in (sizes, scores)
        ]
        own = [f"{one.value:.2f} [{one.low:.2f}, {one.high:.2f}]" for one in found]
        lines.append([f"{n:,}" if n else "all", *own, str(found[0].random)])
    options.out.mkdir(parents=True, exist_ok=True)
    yield f"{options.model}: {len(finding)} pairs rank the neurons, and {len(testing)} test them."
    yield study.table(["Neurons kept", "By absolute score", "By signed score", "Random"], lines)


if __name__ == "__main__":
    study.main(findings, __doc__, "openai-community/gpt2", PRESETS, {})
