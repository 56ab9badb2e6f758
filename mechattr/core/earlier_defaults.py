"""What the names in files from before attribution 3, grid 2 and run folder 3 left unsaid.

Those files name a method or metric by the settings that differed from its defaults. This table of
those defaults describes stored files, so it never changes.
"""

import ast
from typing import Any

_SOURCES = "of=None, context=None, pool=True"
_GRADIENT = "norm=False, readout=None"
_GAME = "units=None, baseline={game}, readout=None"
_SENTENCES = "units=sentences, baseline={sentence}, length_weighted=False"
_HARD = "baseline={hard}, stride=1, seed=0, follow='prediction'"
_FRACTIONS = "fractions=(0.01, 0.05, 0.1, 0.2, 0.5)"
_SOFT = (
    "routing=dynamic, draws=15, stride=1, signed='abs', distance=None, seed=0, follow='prediction'"
)
_PI_SOFT = f"{_SOFT}, grid={tuple(step / 20 for step in range(1, 20))}, unreachable='share'"
_RISE = f"{_SOURCES}, follow='prediction', baseline={{sentence}}, scored='output'"
_CITATION = f"{_SOURCES}, follow='prediction', baseline='delete'"

_DEFAULTS = {
    "Attention": "last_layer=False",
    "AttentionXIG": "steps=20, baseline={attention}, queries='all'",
    "AttnLRP": f"{_GRADIENT}, rules='attn'",
    "CAGE": "base=Perturbation, units=sentences, mode='normalised', credit='total'",
    "CLP": f"{_SENTENCES}, measure='kl'",
    "ContextCite": "units=sentences, context=None, ablations=64, alpha=0.01, baseline='delete', "
    "seed=0",
    "DeepLIFT": f"{_GRADIENT}, rules='conserving', baseline={{path}}",
    "GIM": f"{_GRADIENT}, temperature=2.0, baseline=None",
    "GradELLM": "layers=None, loosen=True, gradient_at='before', kv_map='model', readout=None, "
    "depth=0.5, similarity='cosine', rules='gradient'",
    "Infill": f"{_SENTENCES}, filler='FacebookAI/roberta-base'",
    "InputXGradient": _GRADIENT,
    "IntegratedGradients": f"{_GRADIENT}, steps=50, baseline={{path}}, max_steps=None, "
    "rule='gauss', special=False",
    "KernelSHAP": f"{_GAME}, budget=None, seed=0",
    "Occlusion": _GAME,
    "PartitionSHAP": f"{_GAME}, budget=500",
    "Perturbation": _SENTENCES,
    "ProxySPEX": f"{_GAME}, budget=None, target=None, seed=0, terms=None, energy=None, refit=True, "
    "depths=(3, 5), rates=(0.1,), sizes=None, folds=1, estimator='spectrum'",
    "Random": "seed=0",
    "ReAGent": "rate=0.3, keep=5, top_k=3, steps=200, probes=8, sampler=uniform_tokens, "
    "units=None, seed=0",
    "Rollout": "",
    "Saliency": "norm=True, readout=None",
    "Uniform": "",
    "ValueZeroing": "rollout=False",
    "AUPRC": "signed='raw'",
    "BaselineStability": "baselines=None",
    "Comprehensiveness": f"{_HARD}, {_FRACTIONS}",
    "Cost": "runs=3",
    "Coverage": f"{_SOURCES}, form='two-sided', output=False",
    "Deletion": f"{_HARD}, points=20",
    "InputStability": "edits=(toggle_full_stop, neutral_prefix, swap_neutral_word), tolerance=0.1",
    "Insertion": f"{_HARD}, points=20",
    "LDS": f"{_CITATION}, masks=100, seed=0",
    "MAS": _RISE,
    "PiSoftNC": _PI_SOFT,
    "PiSoftNS": _PI_SOFT,
    "RISE": _RISE,
    "SeedStability": "runs=5",
    "SoftNC": _SOFT,
    "SoftNS": _SOFT,
    "Specificity": "answers=3, seed=0",
    "Sufficiency": f"{_HARD}, {_FRACTIONS}",
    "TokenClassMass": "",
    "TokenF1": "signed='raw', k=None, seed=0",
    "TopKDrop": f"{_CITATION}, k=(1, 3, 5)",
}
_IN_A_DECODER = {
    "game": "mean",
    "path": "mean",
    "hard": "zero",
    "sentence": "eos",
    "attention": "eos",
}
_IN_AN_ENCODER = dict.fromkeys(_IN_A_DECODER, "mask") | {"path": "pad", "attention": "pad"}

TASK: dict[str, Any] = {
    **dict.fromkeys("text_column template target foil gold_column label reply pair".split()),
    **{"chat": False, "max_tokens": 4, "temperature": 0.0, "readout": "logit", "seed": 0},
}


def settings_of(name: str, is_encoder: bool) -> str | None:
    """The name with every setting that it stood for. None if it is a user's own."""
    # A name may go on, as in "Occlusion, shuffled", and Python cannot read "<lambda>".
    try:
        tree = ast.parse(name.replace("<lambda>", "_lambda_"), mode="eval").body
        spelled = _spelled(tree.elts[0] if isinstance(tree, ast.Tuple) else tree, is_encoder)
    except (SyntaxError, ValueError, IndexError, RecursionError, MemoryError):
        return None
    return spelled and spelled.replace("_lambda_", "<lambda>")


def has_changed(name: str, settings: str | None) -> bool:
    """Whether these settings rest on an earlier default, so that the name alone would mislead."""
    if settings is None or settings not in (settings_of(name, True), settings_of(name, False)):
        return False
    rests_on_a_baseline = settings_of(name, True) != settings_of(name, False)
    return rests_on_a_baseline or name.startswith(("IntegratedGradients", "ProxySPEX"))


def _spelled(node: ast.expr, is_encoder: bool) -> str | None:
    kind = ast.unparse(node.func if isinstance(node, ast.Call) else node)
    if kind not in _DEFAULTS:
        return None
    if isinstance(node, ast.Call) and node.args:  # A graph's credit is named CAGE(its base).
        return _spelled(node.args[0], is_encoder)
    baselines = _IN_AN_ENCODER if is_encoder else _IN_A_DECODER
    usual = _DEFAULTS[kind].format(**{key: repr(one) for key, one in baselines.items()})
    values = _keywords(ast.parse(f"{kind}({usual})", mode="eval").body) | _keywords(node)
    listed = (f"{k}={_spelled(x, is_encoder) or ast.unparse(x)}" for k, x in values.items())
    return f"{kind}({', '.join(listed)})" if values else kind


def _keywords(node: ast.expr) -> dict[str | None, ast.expr]:
    return {one.arg: one.value for one in node.keywords} if isinstance(node, ast.Call) else {}
