"""A two-layer GPT-2 whose weights are set by hand, so that its circuit is known.

Head 0.0 attends to the previous token and copies it. Head 1.1 looks for the position whose
previous token is the current one, and predicts the token there. Head 1.2 is its twin, if one is
asked for. Every other head is a decoy: it writes much, and differently on each prompt, where
nothing reads.
"""

import functools

import torch

from tests import tiny

FIRST, SIZE = 40, 12
TOKEN, POSITION, PREVIOUS, ANSWER, UNREAD = (torch.arange(SIZE) + SIZE * n for n in range(5))
WIDTH, HEAD = 64, 16


@functools.cache
def model(twin=False):
    weights = tiny.plain("gpt2", hidden_size=WIDTH, num_hidden_layers=2, tie_word_embeddings=False)
    base, each = weights.transformer, torch.arange(SIZE)
    for name, weight in weights.named_parameters():
        weight.data.fill_(float("ln_" in name and name.endswith("weight")))

    def read(layer, head, letter, dims, size, into=each):
        columns = "qkv".index(letter) * WIDTH + head * HEAD + into
        base.h[layer].attn.c_attn.weight.data[dims, columns] = size

    def write(layer, head, dims, size):
        base.h[layer].attn.c_proj.weight.data[head * HEAD + each, dims] = size

    base.wte.weight.data[FIRST + each, TOKEN] = 1
    base.wpe.weight.data[each, POSITION] = 1
    weights.lm_head.weight.data[FIRST + each, ANSWER] = 1
    read(0, 0, "q", POSITION[1:], 2, into=each[:-1])
    read(0, 0, "k", POSITION, 2)
    read(0, 0, "v", TOKEN, 1)
    write(0, 0, PREVIOUS, 0.2)
    inducers = [(1, 1), (1, 2)] if twin else [(1, 1)]
    for place in inducers:
        read(*place, "q", TOKEN, 2)
        read(*place, "k", PREVIOUS, 2)
        read(*place, "v", TOKEN, 1)
        write(*place, ANSWER, 1)
    for place in {(layer, head) for layer in (0, 1) for head in range(4)} - {(0, 0), *inducers}:
        read(*place, "v", TOKEN, 1)
        write(*place, UNREAD, 0.1)
    return tiny.wrap(weights, "gpt2")


def examples(model, count=8):
    """a b c d e a -> b. The counterfactual, c b a d e a, makes it d."""
    rng, found = torch.Generator().manual_seed(0), []
    for _ in range(count):
        start, a, b, c, d, e = (FIRST + torch.randperm(SIZE, generator=rng)[:6]).tolist()
        other = [start, c, b, a, d, e, a]
        found.append(model.example([start, a, b, c, d, e, a], [b], foil=[d], counterfactual=other))
    return found
