"""Edges by brute force in plain `transformers`: each destination has a copy of the stream."""

import contextlib
import functools

import torch

from tests import tiny

PAIRS = [
    ([40, 41, 42, 43, 44, 45, 46], [40, 41, 50, 43, 51, 45, 46], [60], [61]),
    ([70, 71, 72, 73], [74, 71, 72, 73], [62], [63]),
    ([80, 81, 82, 83, 84], [80, 81, 82, 85, 84], [64, 65], [66, 67]),
]
"""A prompt, its counterfactual, the target and the foil."""


def examples(model, readout="logit", **options):
    return [
        model.example(prompt, target, foil=foil, counterfactual=other, readout=readout, **options)
        for prompt, other, target, foil in PAIRS
    ]


class Slow:
    def __init__(self, family):
        self.family, self.weights = family, tiny.pair(family, torch.float64)[0]
        base = self.weights.base_model
        self.blocks = base.h if family == "gpt2" else base.layers
        self.final = next(
            getattr(base, name)
            for name in ("ln_f", "final_layer_norm", "norm")
            if hasattr(base, name)
        )
        self.n_kv = getattr(self.weights.config, "num_key_value_heads", tiny.HEADS)

    def parts(self, block):
        """The attention's norm, {projection: letters}, W_O, the MLP's norm, and what it writes."""
        if self.family == "gpt2":
            return block.ln_1, {block.attn.c_attn: "qkv"}, block.attn.c_proj, block.ln_2, block.mlp
        norm, mlp_norm, mlp = block.input_layernorm, block.post_attention_layernorm, block.mlp
        if self.family == "pythia":
            attn = block.attention
            return norm, {attn.query_key_value: "qkv"}, attn.dense, mlp_norm, mlp
        attn = block.self_attn
        if self.family == "gemma2":
            mlp_norm, mlp = block.pre_feedforward_layernorm, block.post_feedforward_layernorm
        return (
            norm,
            {attn.q_proj: "q", attn.k_proj: "k", attn.v_proj: "v"},
            attn.o_proj,
            mlp_norm,
            mlp,
        )

    def columns(self, letters, width):
        """The (letter, head) of each equal slice of a projection's output."""
        heads = range(tiny.HEADS if "q" in letters else self.n_kv)
        owners = [(letter, head) for letter in letters for head in heads]
        if self.family == "pythia":
            owners = [(letter, head) for head in heads for letter in letters]
        return zip(owners, torch.arange(width).chunk(len(owners)), strict=True)

    def run(self, ids, other=None, kept=None, embeddings=None):
        """The logits, and each source's output. `kept(source, destination)` is an edge's mask."""
        live, streams = {}, {}

        def seen_by(destination, stream):
            sources = list(live)
            if self.family == "pythia" and destination.startswith("m"):
                sources = [name for name in live if not name.startswith(f"a{destination[1:]}.")]
            for source in sources if other else ():
                stream = stream + (1 - kept(source, destination)) * (other[source] - live[source])
            return stream

        def keep_stream(layer, _, inputs):
            streams[layer] = inputs[0]
            live.setdefault("input", inputs[0])

        def project(layer, norm, letters, module, _, output):
            pieces = [
                module.forward(
                    norm.forward(seen_by(f"a{layer}.h{head}<{letter}>", streams[layer]))
                )[..., columns]
                for (letter, head), columns in self.columns(letters, output.shape[-1])
            ]
            return torch.cat(pieces, dim=-1)

        def keep_heads(layer, block, module, inputs, output):
            (z,) = inputs
            for head, columns in enumerate(torch.arange(z.shape[-1]).chunk(tiny.HEADS)):
                alone = z * torch.isin(torch.arange(z.shape[-1]), columns)
                written = module.forward(alone) - module.forward(z * 0)
                if self.family == "gemma2":
                    norm = block.post_attention_layernorm
                    size = (output.square().mean(-1, keepdim=True) + norm.eps).sqrt()
                    written = written * (1 + norm.weight) / size
                live[f"a{layer}.h{head}"] = written

        with contextlib.ExitStack() as stack:
            for layer, block in enumerate(self.blocks):
                norm, projections, w_o, mlp_norm, mlp = self.parts(block)
                name = f"m{layer}"
                handles = [
                    norm.register_forward_pre_hook(functools.partial(keep_stream, layer)),
                    w_o.register_forward_hook(functools.partial(keep_heads, layer, block)),
                    mlp_norm.register_forward_pre_hook(lambda _, x, n=name: seen_by(n, x[0])),
                    mlp.register_forward_hook(lambda _, __, y, n=name: live.update({n: y})),
                ]
                for module, letters in projections.items():
                    hook = functools.partial(project, layer, norm, letters)
                    handles.append(module.register_forward_hook(hook))
                for handle in handles:
                    stack.enter_context(handle)
            final = self.final.register_forward_pre_hook(lambda _, x: seen_by("logits", x[0]))
            stack.enter_context(final)
            if embeddings is None:
                embeddings = self.embed(ids)
            return self.weights(inputs_embeds=embeddings).logits[0], live

    def embed(self, ids):
        return self.weights.get_input_embeddings()(torch.tensor([ids])).detach()

    @functools.cache  # noqa: B019
    def outputs(self, ids):
        with torch.no_grad():
            return self.run(list(ids))[1]

    def score(self, pair, kept):
        """The logit difference, with each answer read after its own tokens."""
        prompt, counterfactual, target, foil = pair
        total = 0
        for answer, sign in ((target, 1), (foil, -1)):
            logits, _ = self.run(prompt + answer, self.outputs((*counterfactual, *answer)), kept)
            total = total + sign * logits[len(prompt) - 1 : -1][range(len(answer)), answer].sum()
        return total

    def drop(self, pair, edges):
        """When these (source, destination) edges carry the counterfactual."""
        with torch.no_grad():
            return self.score(pair, lambda *_: 1) - self.score(pair, lambda *e: int(e not in edges))

    def slopes(self, pair, edges, point):
        """Each edge's clean gap, times the gradient at a point between the two inputs."""
        prompt, counterfactual, target, foil = pair
        masks, total = torch.ones(len(edges), dtype=torch.float64, requires_grad=True), 0
        by_edge = dict(zip(edges, masks, strict=True))
        for answer, sign in ((target, 1), (foil, -1)):
            own, theirs = prompt + answer, counterfactual + answer
            x = torch.lerp(self.embed(theirs), self.embed(own), point)
            with torch.no_grad():
                here = self.run(own, embeddings=x)[1]
            clean, corrupted = self.outputs(tuple(own)), self.outputs(tuple(theirs))
            other = {name: here[name] + corrupted[name] - clean[name] for name in here}
            logits, _ = self.run(own, other, lambda *edge: by_edge[edge], x)
            total = total + sign * logits[len(prompt) - 1 : -1][range(len(answer)), answer].sum()
        return torch.autograd.grad(total, masks)[0]


@functools.cache
def of(family):
    return Slow(family), tiny.model(family, torch.float64)


def edges_of(circuit):
    frame = circuit.frame()
    return list(zip(frame.source, frame.destination, strict=True))
