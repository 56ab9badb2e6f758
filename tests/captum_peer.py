"""Our methods and Captum's, the latter on the plain Hugging Face model."""

import warnings

import torch
from captum import attr

import mechattr as ma
from tests import tiny

METHODS = {
    "Saliency": ma.Saliency(),
    "InputXGradient": ma.InputXGradient(),
    # From a space, SmolLM2's path crosses a cliff at which float32's rounding grows to 2e-3.
    "IntegratedGradients": ma.IntegratedGradients(steps=50, baseline="mean"),
    "DeepLIFT": ma.DeepLIFT(rules="captum"),
    "Occlusion": ma.Occlusion(),
}


class Readouts(torch.nn.Module):
    def __init__(self, weights, example):
        super().__init__()
        self.weights, self.example = weights, example

    def forward(self, embeddings):
        return tiny.plain_values(self.weights, self.example, embeddings)


def captum_scores(name, weights, tokenizer, example):
    x, table = tiny.plain_embeddings(weights, example)[None], weights.get_input_embeddings()
    space = tokenizer.encode(" ", add_special_tokens=False)
    fill = table(torch.tensor(tokenizer.mask_token_id if example.is_classification else space[0]))
    if name == "IntegratedGradients":
        fill = table(torch.arange(table.num_embeddings)).mean(dim=0)
    baseline, f = (
        torch.where(example.special[:, None], x, fill.detach()),
        Readouts(weights, example),
    )
    tokens = torch.arange(x.shape[1])[None, :, None]
    run = {
        "Saliency": lambda t: attr.Saliency(f).attribute(x, t, abs=False).norm(dim=-1),
        "InputXGradient": lambda t: attr.InputXGradient(f).attribute(x, t).sum(-1),
        "IntegratedGradients": lambda t: (
            attr.IntegratedGradients(f).attribute(x, baseline, t).sum(-1)
        ),
        "DeepLIFT": lambda t: attr.DeepLift(f).attribute(x, baseline, t).sum(-1),
        "Occlusion": lambda t: attr.FeatureAblation(f).attribute(
            x, baseline, t, feature_mask=tokens
        )[..., 0],
    }[name]
    return torch.cat([run(target) for target in range(len(example.targets))]).detach().float()


def largest_difference(name, weights, model, example):
    """As a share of Captum's largest score."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs = captum_scores(name, weights, model.hooked.tokenizer, example)
        ours = METHODS[name](model, example).scores
    return float((ours - theirs).abs().max() / theirs.abs().max())
