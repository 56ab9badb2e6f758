"""The manual's table of models, from `ma.check`. `python -m tests.adapters.table` rewrites it."""

import functools
import re
from pathlib import Path

import mechattr as ma
from tests import tiny

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
NAMES = {
    "gpt2": "GPT-2",
    "pythia": "Pythia",
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "gemma2": "Gemma-2",
    "gemma3": "Gemma-3",
    "opt": "OPT",
    "gpt_neo": "GPT-Neo",
    "gptj": "GPT-J",
    "bloom": "Bloom",
    "falcon": "Falcon",
    "phi": "Phi",
    "phi3": "Phi-3",
    "olmo2": "OLMo-2",
    "granite": "Granite",
    "cohere": "Cohere",
    "mixtral": "Mixtral",
    "qwen3_moe": "Qwen3-MoE",
    "distilbert": "DistilBERT",
    "bert": "BERT",
    "roberta": "RoBERTa",
    "deberta": "DeBERTa-v3",
    "modernbert": "ModernBERT",
    "t5": "T5",
    "bart": "BART",
    "marian": "Marian",
}
REFUSED_ON_3_9 = ("falcon", "phi", "olmo2", "gemma3", "granite", "cohere", "qwen3_moe")


@functools.cache
def checked(family):
    weights, model = tiny.pair(family)
    return ma.check(model, weights)


def row(family):
    def refused(group):
        lines = (line for line in checked(family).lines if line.group.startswith(group))
        return [line.name for line in lines if line.status == "refused"]

    sites = ", ".join(f"`{kind}`" for kind in refused("Sites"))
    cells = [NAMES[family], sites, ", ".join(refused("Shortcuts")), ", ".join(refused("Tools"))]
    cells.append("Refused" if family in REFUSED_ON_3_9 else "Yes")
    return f"| {' | '.join(cell or 'None' for cell in cells)} |"


if __name__ == "__main__":
    rows = "".join(f"{row(family)}\n" for family in NAMES)
    PAGE.write_text(re.sub(r"(?<=\|---\|---\|---\|---\|---\|\n)(\|.*\n)*", rows, PAGE.read_text()))
