"""Everything gives on a GPU what it gives on a CPU."""

import copy
import dataclasses
import functools
import itertools
import warnings

import accelerate.hooks
import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.runtime import budget
from mechattr.support.settings import describe
from tests import contract, tiny
from tests.bias.helpers import NOUNS, TASK
from tests.circuits import slow
from tests.features.planted import Planted
from tests.lenses.helpers import TEXTS
from tests.runtime.helpers import examples_of

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU"),
    contract.EXPECTED_DOUBTS,
]


@functools.cache
def on_gpu(family, dtype=torch.float32):
    return tiny.wrap(tiny.plain(family, dtype).cuda(), family)


def same(family, compute):
    ours, theirs = compute(on_gpu(family)).cpu(), compute(tiny.model(family))
    assert_close(ours, theirs, atol=1e-3 * max(1.0, float(theirs.abs().max())), rtol=0)
    assert compute(on_gpu(family, torch.bfloat16)).isfinite().all()


@pytest.mark.parametrize(
    "thing", contract.METHODS + contract.METRICS + contract.JUDGES, ids=describe
)
def test_methods_and_metrics(family, thing):
    example = contract.example_for(thing, family)
    same(family, lambda model: contract.outcome(thing, model, example))


def edits(model):
    example = tiny.example(model, counterfactual="The dog is blue and the grass")
    site, others = ma.Site("z", 1, 2), [tiny.example(model, "a dull film")]
    fills = [None, ma.mean(model, others), ma.resample(model, others)]
    listed = [*(ma.ablate(site, fill) for fill in fills), ma.patch(site)]
    listed.append(ma.steer(ma.Site("resid_pre", 1), torch.arange(32) / 9))
    return torch.stack([model.under(edit).score(example) for edit in listed])


def grids(model):
    example = tiny.example(model, counterfactual="The dog is blue and the grass")
    site = ma.Site("z", 1)
    found = [
        ma.GradELLM().by_head(model, example),
        ma.AttnLRP().grid(model, example, site),
        ma.activation_patching(model, example, site),
        ma.attribution_patching(model, example, site),
    ]
    return torch.cat([grid.scores.flatten() for grid in found])


def heads(model):
    game = ma.head_game(model, tiny.example(model), 1, value="margin")
    spectrum = ma.ProxySPEX()(game)
    pruned = model.under(game.prune([1, 0, 0, 1])).score(tiny.example(model))
    return torch.cat([spectrum.shapley(2).scores, pruned[None]])


def lenses(model):
    affine, decode = ma.AffineMap.fit(model, TEXTS), ma.BALOR(1, "divided", temperature=0.5)
    reading = ma.patchscope(model, "a cat", None, "The {x} is", layer=0, decode=decode)
    agreement = ma.next_token_agreement(model, TEXTS[:2], mapping=affine)["surprisal"]
    lens = ma.logit_lens(model, "The sky", mapping=affine).logits(1).flatten()
    return torch.cat([reading.logits, lens, torch.tensor(agreement.to_numpy()).float()])


def bias(model):
    steered = model.under(ma.bias.fair_steer(model, TASK, NOUNS))
    tuned = ma.bias.fine_tune(model, TASK, NOUNS)
    found = [view.logits("The sky is")[-1].cpu() for view in (steered, tuned)]
    q = torch.tensor(ma.bias.split(model, TASK, NOUNS)["q"].to_numpy()).float()
    return torch.cat([*found, q, ma.bias.choose_layer(model, TASK, NOUNS).gsa])


def features(model):
    example = tiny.example(model, counterfactual="The dog is blue and the grass")
    weights = vars(Planted.random()).values()
    sae = Planted(*(one.to(model.adapter.embedding.device) for one in weights)).at()
    direction = ma.Direction(sae.site, torch.arange(32.0))
    sites = [sae.features([1, 5]), sae.error(), direction, ma.Site("post", 0, features=3)]
    found = [
        model.sweep(example, map(ma.ablate, sites)),
        model.gradients(example, sae.features()),
        model.score(example.reading(direction)),
        ma.attribution_patching(model, example, sae.features()).scores.sum(),
        ma.logit_lens(model, sae.features(1)).logits(1),
        ma.profile(model, TEXTS[:3], direction).strongest[0].values.max(),
    ]
    return torch.cat([one.flatten().float() for one in found])


def citations(model):
    documents = ["The sky is blue. The grass is green.", "A dull film. Good food."]
    cited = ma.cite(model, "one two three", documents, " is green")
    frame = cited.frame(tested=True).sort_values(["document", "start"])
    return torch.tensor(frame[["score", "drop"]].to_numpy(dtype=float)).flatten().float()


def long_texts(model):
    """With fused attention, and with checkpoints too."""
    model = copy.copy(model)
    model.long_from = 1
    example, found = tiny.example(model), []
    for model.memory in (None, 1):
        methods = ma.GradELLM.recommended(), ma.AttnLRP(), ma.GIM(), ma.Attention(), ma.Occlusion()
        found += [method(model, example).scores for method in methods]
    assert "fused attention" in model.shortcuts.available
    return torch.stack(found)


@pytest.mark.filterwarnings("ignore:.*fit is poor")
@pytest.mark.parametrize(
    "compute", [edits, grids, heads, lenses, bias, features, citations, long_texts]
)
def test_the_rest(decoder, compute):
    same(decoder, compute)


def test_batches_fit_the_memory_that_is_free():
    model = on_gpu("gpt2")
    game = ma.token_game(model, tiny.example(model))
    masks, before = torch.rand(20_000, len(game.players)) < 0.5, budget.memory(model)
    expected, total = game(masks), torch.cuda.get_device_properties().total_memory
    assert budget.memory(model) > 0.5 * before
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**26) / total)
    try:
        assert_close(game(masks), expected, atol=1e-4, rtol=0)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def circuits(model):
    examples = slow.examples(model)
    scores = ma.EAPIG(steps=2)(model, examples)
    soft = ma.Circuit.of(model).with_mask(torch.linspace(0, 1, len(scores)))
    found = [
        scores.scores,
        model.under(soft).score(examples),
        ma.EdgePatching(edges=["input->m0", "m0->a1.h1<k>"])(model, examples).scores,
        ma.path_patching(model, examples).scores,
        ma.direct_effects(model, examples).scores,
    ]
    return torch.cat([one.flatten() for one in found])


def test_circuits(decoder):
    same(decoder, circuits)


def many(model):
    """Results that come to the host together, and a cache that grows."""
    examples = examples_of(model)
    attributions = ma.attribute(model, ma.GradELLM(), examples)
    metrics = [ma.Deletion(), ma.SoftNC(draws=2), ma.SoftNS(draws=2, follow="readout")]
    scores = [score.value for row in ma.evaluate(model, attributions, metrics) for score in row]
    grown = model.generate(["The sky is", "a dull film"], 12)
    found = [one.scores.flatten() for one in attributions] + [model.score(examples)]
    return torch.cat([*found, torch.tensor(scores), model.score(grown)])


def test_many_examples(decoder):
    same(decoder, many)


def test_a_run_knows_its_model_and_edits_on_the_card(tmp_path):
    def run(scale):
        vector = scale * torch.ones(32, device="cuda")
        model = on_gpu("llama", torch.bfloat16).under(ma.steer(ma.Site("resid_pre", 1), vector))
        return ma.run(model, TEXTS, methods=ma.Saliency(), metrics=ma.Deletion(), out=tmp_path)

    assert run(1e-6).frame().equals(run(1e-6).frame())
    with pytest.raises(ma.MechattrError, match="values of edit 0"):
        run(2e-6)


@functools.cache
def split(family):
    """The middle block on the CPU and the rest on the GPU, moved between as a device map does."""
    weights = tiny.plain(family).cuda()
    for block, device in zip(weights.model.layers, ["cuda", "cpu", "cuda"], strict=True):
        hook = accelerate.hooks.AlignDevicesHook(device, place_submodules=True)
        accelerate.hooks.add_hook_to_module(block, hook)
    return ma.load(weights, tokenizer=tiny.tokenizer_of(family))


@tiny.needs_bridge
@pytest.mark.parametrize(
    "thing",
    [*contract.METHODS, *contract.METRICS, edits, grids, heads, circuits, many, long_texts],
    ids=describe,
)
def test_a_model_split_over_two_devices(thing):
    compute = thing
    if dataclasses.is_dataclass(thing):
        example = contract.example_for(thing, "llama")
        compute = functools.partial(contract.outcome, thing, example=example)
    assert not split("llama").shortcuts.missing
    assert_close(compute(split("llama")).cpu(), compute(tiny.model("llama")), atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize("name", [*tiny.SEQ2SEQ, *tiny.MORE_CLASSIFIERS])
def test_more_encoders(name):
    def scores(model):
        methods = ma.GradELLM.recommended(), ma.AttnLRP(), ma.DeepLIFT(), ma.Occlusion()
        return torch.stack([method(model, tiny.example(model)).scores for method in methods])

    same(name, scores)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.SEQ2SEQ, *tiny.MORE_CLASSIFIERS])
def test_a_checkpoint_keeps_its_precision_and_passes_the_check(family, tmp_path):
    model = ma.load(tiny.saved(tiny.plain(family, torch.bfloat16), family, tmp_path))
    assert (model.dtype, model.device.type) == (torch.bfloat16, "cuda")
    found = ma.check(ma.load(tmp_path, dtype="float32"))
    assert found.passed, found


@tiny.needs_bridge
def test_a_model_in_memory_is_followed_onto_the_card(family):
    weights = tiny.plain(family)
    model = ma.load(weights, tokenizer=tiny.tokenizer_of(family))
    before = ma.AttnLRP()(model, tiny.example(model)).scores
    weights.cuda()
    contract.close(ma.AttnLRP()(model, tiny.example(model)).scores, before)
    assert model.device.type == "cuda"


def test_a_model_too_large_for_the_card_is_refused(tmp_path):
    tiny.saved(tiny.plain("llama", intermediate_size=2**18), "llama", tmp_path)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**24) / total)
    try:
        with pytest.raises(ma.MechattrError, match="does not fit in the GPU"):
            ma.load(tmp_path)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_neuron_graphs(decoder):
    def scores(model):
        graph = ma.neuron_graph(model, model.example("The sky is blue and", " green"), 20)
        return torch.tensor(
            [*graph.nodes.score, graph.frame().weight.sum(), graph.test.without_all]
        )

    same(decoder, scores)


def test_subspaces_knockouts_and_their_faithfulness(decoder):
    words = "one two three four five six".split()

    def values(model):
        pairs = [
            model.example(f"The {a} is", " blue", foil=" green", counterfactual=f"The {b} is")
            for a, b in itertools.combinations(words, 2)
        ]
        with warnings.catch_warnings(action="ignore"):
            space = ma.Subspace.learn(model, pairs, ma.Site("resid_post", 1, positions=-1), steps=2)
            found = ma.faithfulness(model, [space], pairs)
        cut = model.under(ma.knock_out(ma.Site("pattern", positions=-1), keys=1)).score(pairs)
        return torch.cat([torch.tensor(found.scores.circuit.tolist()), cut.cpu().float()])

    same(decoder, values)
