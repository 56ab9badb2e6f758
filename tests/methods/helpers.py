"""What several test files share."""

import torch

from tests import tiny

PROMPT, OUTPUT = "The sky is blue. A good movie! Name a fruit:", " Snow is cold. The grass. Yes"

SENTENCES = ["The sky is blue.", " A good movie!", " Name a fruit:", " Snow is cold.", " Yes"]


def with_rules_as_backward_hooks(weights, mlps=True):
    """The same rules, written the other way: on the plain model's modules, in the backward pass."""

    def scale(factor):
        return lambda module, inputs, output: output.register_hook(lambda g: g * factor) and None

    def activation(module, inputs, y):
        slope = (y / (inputs[0] + 1e-10)).detach()
        return y.detach() + slope * (inputs[0] - inputs[0].detach())

    def norm(module, inputs, y):
        x, eps = inputs[0], getattr(module, "eps", None) or module.variance_epsilon
        x = x - x.mean(-1, keepdim=True) if isinstance(module, torch.nn.LayerNorm) else x
        linear = x / (x.detach().square().mean(-1, keepdim=True) + eps).sqrt() * module.weight
        return y.detach() + linear - linear.detach()

    thirds = torch.tensor([0.25, 0.25, 0.5]).repeat_interleave(tiny.WIDTH)
    rules = {
        ("q_proj", "k_proj", "self.query", "self.key"): scale(0.25),
        ("v_proj", "self.value"): scale(0.5),
        ("c_attn",): scale(thirds),
        ("norm", "LayerNorm", "ln_1", "ln_2", "ln_f"): norm,
    }
    if mlps:
        rules["gate_proj", "up_proj"] = scale(0.5)
        rules["act_fn", "mlp.act", "pooler.activation"] = activation
    for name, module in weights.named_modules():
        for endings, rule in rules.items():
            if name.endswith(endings):
                module.register_forward_hook(rule)
    return weights


def case(family):
    plain, model = tiny.pair(family)
    example = model.example("".join(SENTENCES[:3]), "".join(SENTENCES[3:]))
    return plain, model, example, [example.locate(text.strip()) for text in SENTENCES]


def log_probs(plain, example, ids):
    """[target, vocab], when the ids before the output are `ids`'s."""
    with torch.no_grad():
        logits = plain(ids[None]).logits[0]
    return logits[-len(example.targets) - 1 : -1].log_softmax(-1)


def own(example, log_p):
    return log_p[torch.arange(len(log_p)), list(example.targets)]


def overwritten(model, example, run, ids=()):
    tokens, (first, stop) = example.tokens.clone(), run
    padded = [*ids, *[model.hooked.tokenizer.eos_token_id] * (stop - first)]
    tokens[first:stop] = torch.tensor(padded[: stop - first])
    return tokens


def column(attribution, run):
    return attribution.scores[:, attribution.columns.cuts.index(run[0])]
