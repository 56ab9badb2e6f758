"""Models with planted weights, in which one known token decides the prediction."""

import functools

import torch

from tests import tiny

TEXT = "one two three four good five six cat dog film"


def direction(index):
    """Zero-mean, so that a LayerNorm only rescales it."""
    vector = torch.zeros(tiny.WIDTH)
    vector[8 * index : 8 * index + 8] = torch.tensor([1.0, -1.0]).repeat(4)
    return vector


@functools.cache
def case(family):
    """Block 0 attends uniformly and copies a direction that only "good" has; the head reads it."""
    weights, words = tiny.plain(family), tiny.tokenizer_of(family)
    [good], [answer] = (words.encode(word, add_special_tokens=False) for word in (" good", " B"))
    common, signal, output = direction(0), direction(1), direction(2)
    copy = 4 * torch.outer(output, signal) / 8
    with torch.no_grad():
        for weight in weights.parameters():
            weight.zero_()
        for module in weights.modules():
            if isinstance(module, torch.nn.LayerNorm):
                module.weight.fill_(1)
        table = weights.get_input_embeddings().weight
        table[good] = signal
        if family == "gpt2":
            weights.transformer.wpe.weight[:] = common
            attn = weights.transformer.h[0].attn
            attn.c_attn.weight[:, 2 * tiny.WIDTH :] = torch.eye(tiny.WIDTH)
            attn.c_proj.weight[:] = copy.T
            table[answer] = output  # Tied to the unembedding.
        else:
            weights.bert.embeddings.position_embeddings.weight[:] = common
            attention = weights.bert.encoder.layer[0].attention
            attention.self.value.weight[:] = torch.eye(tiny.WIDTH)
            attention.output.dense.weight[:] = copy
            weights.bert.pooler.dense.weight[0] = output / 8
            weights.classifier.weight[2, 0] = 8
            weights.classifier.bias[2] = -2
    model = tiny.wrap(weights, family)
    example = model.example(TEXT, gold=["good"])
    assert example.output in (" B", "positive")
    return model, example, example.gold[0]
