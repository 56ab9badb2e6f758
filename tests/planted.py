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


def weights(family, synonym=None, context=tiny.CONTEXT, strength=4):
    """Block 0 attends uniformly and copies a direction that only "good" has; the head reads it."""
    plain, words = tiny.plain(family, max_position_embeddings=context), tiny.tokenizer_of(family)
    [good], [answer] = (words.encode(word, add_special_tokens=False) for word in (" good", " B"))
    common, signal, output = direction(0), direction(1), direction(2)
    copy = strength * torch.outer(output, signal) / 8
    with torch.no_grad():
        for weight in plain.parameters():
            weight.zero_()
        for module in plain.modules():
            if isinstance(module, torch.nn.LayerNorm):
                module.weight.fill_(1)
        table = plain.get_input_embeddings().weight
        table[good] = signal
        if synonym:
            table[words.encode(f" {synonym}", add_special_tokens=False)] = signal
        if family == "gpt2":
            plain.transformer.wpe.weight[:] = common
            attn = plain.transformer.h[0].attn
            attn.c_attn.weight[:, 2 * tiny.WIDTH :] = torch.eye(tiny.WIDTH)
            attn.c_proj.weight[:] = copy.T
            table[answer] = output  # Tied to the unembedding.
        else:
            plain.bert.embeddings.position_embeddings.weight[:] = common
            attention = plain.bert.encoder.layer[0].attention
            attention.self.value.weight[:] = torch.eye(tiny.WIDTH)
            attention.output.dense.weight[:] = copy
            plain.bert.pooler.dense.weight[0] = output / 8
            plain.classifier.weight[2, 0] = 8
            plain.classifier.bias[2] = -2
    return plain


@functools.cache
def case(family, **options):
    model = tiny.wrap(weights(family, **options), family)
    example = model.example(TEXT, gold=["good"])
    assert example.output in (" B", "positive")
    return model, example, example.gold[0]
