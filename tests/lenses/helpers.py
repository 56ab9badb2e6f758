"""What several test files share."""

import random

import torch

import mechattr as ma
from tests import tiny

WORDS = " ".join(tiny.CORPUS).split()
TEXTS = [" ".join(random.Random(seed).sample(WORDS, 12)) for seed in range(20)]

SOURCE, PROMPT = "The grass is green now", "The capital of {x} is"


def ids(model, text):
    example = model.example(text, [9])
    return example.tokens[: example.n_prompt].tolist()


def state(model, layer, text="The grass"):
    return model.record(text, ma.Site("resid_post"))["resid_post", layer][0, -1]


@torch.no_grad()
def plain_logits(weights, tokens, layer=None, position=None, vector=None):
    def overwrite(block, inputs, output):
        (output[0] if isinstance(output, tuple) else output)[0, position] = vector

    base = weights.base_model
    blocks = base.h if hasattr(base, "h") else base.layers
    with blocks[layer or 0].register_forward_hook(
        overwrite if layer is not None else lambda *_: None
    ):
        return weights(torch.tensor([tokens])).logits[0, -1]
