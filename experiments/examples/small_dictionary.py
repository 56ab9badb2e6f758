"""Train a small top-k autoencoder (Gao et al., arXiv 2406.04093), and save it as SAELens does.

It stands in for a pretrained dictionary in `fact_features.py`. Its sentences are model-written
templates about countries, so it fits such text and little else.
"""

import itertools
import json
from pathlib import Path

import safetensors.torch
import torch

import mechattr as ma

PLACES = [
    line.split()
    for line in """France Paris French, Germany Berlin German, Italy Rome Italian,
    Spain Madrid Spanish, Japan Tokyo Japanese, China Beijing Chinese, Russia Moscow Russian,
    Poland Warsaw Polish, Greece Athens Greek, Sweden Stockholm Swedish, Turkey Istanbul Turkish,
    Norway Oslo Norwegian, Portugal Lisbon Portuguese, Denmark Copenhagen Danish,
    Finland Helsinki Finnish, Hungary Budapest Hungarian, Korea Seoul Korean,
    Thailand Bangkok Thai, Egypt Cairo Egyptian, Ireland Dublin Irish""".split(",")
]
OPENINGS = ["We think that", "Last year,", "They say that", "In the end", "Today", "And so"]
CLAUSES = [
    "the people of {country} speak {adjective} at home",
    "most children in {city} learn to speak {adjective} well",
    "my friend moved to {city} and now writes in {adjective}",
    "the capital of {country} is {city}, a very old town",
    "a man who was born in {country} speaks fluent {adjective}",
    "the {adjective} government met in {city} on Monday",
    "she flew from {city} to see the rest of {country}",
    "the language of the schools in {country} is {adjective}",
    "he cooked {adjective} food for his family all week",
    "prices in {country} rose faster than anyone had hoped",
]


def sentences() -> list[str]:
    texts = [
        f"{opening} {clause.format(country=country, city=city, adjective=adjective)}."
        for opening, clause, (country, city, adjective) in itertools.product(
            OPENINGS, CLAUSES, PLACES
        )
    ]
    order = torch.randperm(len(texts), generator=torch.Generator().manual_seed(0))
    return [texts[index] for index in order]


def train(
    model: ma.Model, texts: list[str], layer: int, folder: Path, count: int = 512, k: int = 8
) -> None:
    # The first position is far larger than the others, and padding is zeros.
    x = model.read(texts, ma.Site("resid_post", layer), pad=True)[:, 0, 1:].flatten(0, 1)
    x = x[x.any(dim=1)]
    mean, spread, rng = x.mean(dim=0), x.std(), torch.Generator().manual_seed(0)
    x = (x - mean) / spread
    decoder = torch.nn.functional.normalize(torch.randn(count, x.shape[1], generator=rng))
    encoder, bias = decoder.T.clone(), torch.zeros(count)
    optimiser = torch.optim.Adam([w.requires_grad_() for w in (encoder, bias, decoder)], lr=2e-3)
    for _ in range(500):
        batch = x[torch.randint(len(x), (256,), generator=rng)]
        top = (batch @ encoder + bias).topk(k)
        features = torch.zeros(len(batch), count).scatter(1, top.indices, top.values.relu())
        optimiser.zero_grad()
        (features @ decoder - batch).square().mean().backward()
        optimiser.step()
        decoder.data = torch.nn.functional.normalize(decoder.data)
    weights = {"W_enc": encoder, "b_enc": bias * spread, "W_dec": decoder, "b_dec": mean}
    folder.mkdir(parents=True, exist_ok=True)
    stored = {name: weight.detach().cpu().contiguous() for name, weight in weights.items()}
    safetensors.torch.save_file(stored, folder / "sae_weights.safetensors")
    config = {"architecture": "topk", "k": k, "hook_name": f"blocks.{layer}.hook_resid_post"}
    (folder / "cfg.json").write_text(json.dumps(config))
