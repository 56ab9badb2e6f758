"""A new method in ten lines, ranked against the built-in ones from the command line."""

import subprocess
from pathlib import Path

import torch

import mechattr as ma


def normed_attention(model: ma.Model, example: ma.Example) -> ma.Attribution:
    """Attention times the size of the value it carries (Kobayashi et al., arXiv 2004.10102)."""
    cache = model.record(example, ma.Site("pattern"), ma.Site("v"))
    scores = torch.zeros(example.visible.shape)
    for layer in range(model.hooked.cfg.n_layers):
        pattern = cache[f"blocks.{layer}.attn.hook_pattern"][0, :, example.read_positions]
        sizes = cache[f"blocks.{layer}.attn.hook_v"][0].norm(dim=-1).T
        sizes = sizes.repeat_interleave(len(pattern) // len(sizes), dim=0)
        scores += (pattern * sizes[:, None]).sum(dim=0).cpu()
    return ma.Attribution(example, scores)


# Model-written.
REVIEWS = """a dull , lifeless film
warm , funny and beautifully acted
the plot makes no sense at all
one of the best films of the year
too long and far too pleased with itself
a small story told with great care
the jokes fall flat every time
an honest and moving portrait"""

if __name__ == "__main__":
    data, out = Path("reviews.txt").resolve(), Path("new_method").resolve()
    data.write_text(REVIEWS, encoding="utf-8")
    model = ["--model", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"]
    methods = ["--methods", "new_method:normed_attention", "attention", "grad-ellm", "attn-lrp"]
    metrics = ["--metrics", "comprehensiveness", "deletion"]
    # module:name is looked for in the working folder.
    run = ["mechattr", "run", str(data), *model, *methods, *metrics, "--out", str(out)]
    subprocess.run(run, cwd=Path(__file__).parent, check=True)
    ma.Run(out).report().write_html("new_method.html")
