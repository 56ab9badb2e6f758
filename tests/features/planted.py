"""Dictionaries with known weights, and edits written straight into `transformers`."""

import contextlib
from dataclasses import dataclass

import torch

import mechattr as ma
from tests import tiny

LAYER = 1
STREAM = ma.Site("resid_post", layers=LAYER)
PROMPT, OTHER = "The sky is blue and the grass", "The sky is green and the cat"


@dataclass
class Planted:
    """Overcomplete and far from orthogonal, with an error that matters."""

    W_enc: torch.Tensor
    b_enc: torch.Tensor
    W_dec: torch.Tensor
    b_dec: torch.Tensor

    @classmethod
    def random(cls, width=tiny.WIDTH, count=40, dtype=torch.float32, seed=0):
        rng = torch.Generator().manual_seed(seed)
        shapes = [(width, count), (count,), (count, width), (width,)]
        W_enc, b_enc, W_dec, b_dec = (torch.randn(s, generator=rng).to(dtype) for s in shapes)
        return cls(W_enc / width**0.5, b_enc - 1, W_dec / width**0.5, 0.1 * b_dec)

    def encode(self, x):
        return ((x - self.b_dec) @ self.W_enc + self.b_enc).relu()

    def decode(self, features):
        return features @ self.W_dec + self.b_dec

    def at(self, site=STREAM, **options):
        return ma.Dictionary(site, self.encode, self.decode, may_fit_poorly=True, **options)


def pair(model, prompt=PROMPT, other=OTHER, **options):
    target = 0 if model.is_classifier else " is"
    return model.example(prompt, target, counterfactual=other, **{"readout": "logit"} | options)


@contextlib.contextmanager
def hooked(module, fn, before=False):
    """`fn` on a module's output, or on its input."""
    if before:
        handle = module.register_forward_pre_hook(lambda _, inputs: (fn(inputs[0]),))
    else:
        handle = module.register_forward_hook(lambda _, __, output: fn(output))
    with handle:
        yield


def llama_run(example, fn=lambda x: x, at="stream", dtype=torch.float32):
    """The first target's logit, and what `fn` was given: the stream, the neurons or the heads."""
    weights, seen = tiny.pair("llama", dtype)[0], []
    block = weights.model.layers[LAYER]
    module = {"stream": block, "neurons": block.mlp.down_proj, "heads": block.self_attn.o_proj}[at]

    def call(x):
        seen.append(x[0].detach().clone())
        return fn(x[0].clone())[None]

    with hooked(module, call, before=at != "stream"):
        logits = weights(example.tokens[None]).logits
    return logits[0, example.n_prompt - 1, example.targets[0]], seen[0]


def llama_gradient(example, at="stream"):
    """The activation, and the gradient of the first target's logit there."""
    _, x = llama_run(example, at=at)
    live = x.clone().requires_grad_()
    return x, torch.autograd.grad(llama_run(example, lambda _: live, at)[0], live)[0]
