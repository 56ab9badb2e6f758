"""Metrics in plain words, and a remedy for each doubt that a result may carry."""

import re
from collections.abc import Iterable

from mechattr.core.score import Score

_PLAIN_NAMES = {
    "Necessity": "the top words' effect, beside the largest",
    "SoftNC": "change when high scores fade",
    "SoftNS": "what survives when low scores fade",
    "PiSoftNC": "change when the top share π fades",
    "PiSoftNS": "what survives with only the top share π",
    "Deletion": "answer left as top words are removed",
    "Insertion": "answer regained as top words return",
    "Comprehensiveness": "drop without the top words",
    "Sufficiency": "drop with only the top words",
    "RISE": "answer left as top sentences are removed",
    "MAS": "mismatch of scores and real drops",
    "TopKDrop": "drop without the top sentences",
    "LDS": "how well scores predict removals",
    "Coverage": "known sources that get a fair share",
    "AUPRC": "ranking of the human rationale",
    "TokenF1": "overlap with the human rationale",
    "TokenClassMass": "share of the score on content words",
    "Specificity": "likeness to unrelated answers' scores",
    "SeedStability": "agreement between seeds",
    "BaselineStability": "agreement between baselines",
    "InputStability": "agreement after small rewordings",
    "Cost": "seconds for an explanation",
}
_PI = (
    "π is the share of the text that is removed (NC) or kept (NS), favouring the highest scores. "
    "It is the same for every method, so that sparse and dense ones compare fairly."
)
_REMEDIES = {
    "completeness gap": "Leave IG's `steps` to it, or try another baseline or method.",
    "all scores (on the text )?are zero|constant scores|no score is positive": (
        "Try another method, and check that no edit cuts the text off from the answer."
    ),
    "after their target": "Have the method score only the tokens that a target can see.",
    "equally similar": "Use a longer prompt, or similarity='attention'.",
    "LRP's rule": "Compare with GIM, which does not need it.",
    "no probe stopped": "Raise `steps`, or treat those targets' scores as rough.",
    "^it ignores [^,]*$": "Set follow='readout' to judge what was explained.",
    "does not move the prediction|no less likely": "Explain a target that depends on the prompt.",
    "removes every sentence": "Choose a smaller k.",
    "like scores": "Use a foil or the readout log_odds, or another method.",
    "single node": "Split the prompt more finely, as with units=ma.words.",
    "first node of the output|no credit goes through": (
        "Read it as a plain attribution, or let the model reason before it answers."
    ),
    "is constant": "Check that the players can change the score.",
}
_HAS_A_REMEDY = re.compile(r"; |\. [A-Z]|which Occlusion would")


def plain_name(metric: str) -> str:
    return _PLAIN_NAMES.get(re.split(r"[( ]", metric)[0], "")


def about_pi(metrics: Iterable[str]) -> str:
    return _PI if any(metric.startswith("PiSoft") for metric in metrics) else ""


def warning(source: str, flag: str) -> str:
    """A flag as a sentence that ends in what to do."""
    remedy = next((fix for sign, fix in _REMEDIES.items() if re.search(sign, flag)), "")
    if not remedy and not _HAS_A_REMEDY.search(flag):
        remedy = "Compare with another method before you rely on it."
    return f"{source}: {flag}. {remedy}".strip()


def warnings_of(scores: Iterable[Score]) -> list[str]:
    """A shuffled control's would only repeat its method's."""
    return [
        warning(f"{score.metric.partition('(')[0]} of {score.method}", flag)
        for score in scores
        if not score.method.endswith(", shuffled")
        for flag in score.flags
    ]
