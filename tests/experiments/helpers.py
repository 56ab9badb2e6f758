"""What several test files share."""

import argparse
import json
from pathlib import Path

from tests import tiny

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
STUDIES = EXPERIMENTS / "studies"


def saved(family, folder, **changes):
    tiny.plain(family, max_position_embeddings=512, num_hidden_layers=2, **changes).save_pretrained(
        folder
    )
    tiny.tokenizer_of(family).save_pretrained(folder)
    return str(folder)


def options_for(folder, tables, **settings):
    for name, listed in tables.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, listed)))
    return argparse.Namespace(data=folder, out=folder / "out", parts=None, **settings)
