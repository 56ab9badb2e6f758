"""A site's activation as what is explained."""

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.support.settings import describe
from tests import contract, tiny
from tests.features.planted import LAYER, PROMPT, Planted, hooked

PLANTED = Planted.random()
PLANTED.b_enc += 3  # So that every feature is active.
SAE = PLANTED.at()
NEURON = ma.Site("post", LAYER, features=5)
MEASURE_THE_PREDICTION = (ma.ARCJSD, ma.CLP, ma.ReAGent, ma.CAGE)
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(completeness gap|no edit changed|did not converge|no less likely)"
)


def stream(embeddings):
    """After block `LAYER` of the plain Llama."""
    weights, seen = tiny.pair("llama")[0], []
    with hooked(weights.model.layers[LAYER], seen.append):
        weights(inputs_embeds=embeddings[None])
    return seen[0][0]


@pytest.mark.parametrize(
    ("positions", "summed"), [(None, [7]), (-1, [7]), (3, [3]), ("middle", [2, 3, 4])]
)
def test_values_gradients_and_occlusion_equal_transformers(llama, positions, summed):
    site = SAE.features([2, 9], positions=positions)
    example = llama.example(PROMPT, " is", readout=site, spans={"middle": range(2, 5)})
    embeddings = tiny.plain_embeddings(tiny.pair("llama")[0], example).requires_grad_()

    def value(embeddings):
        return PLANTED.encode(stream(embeddings))[summed][:, [2, 9]].sum()

    (gradient,) = torch.autograd.grad(clean := value(embeddings), embeddings)
    drops = [clean - value(embeddings.index_fill(0, torch.tensor(i), 0)) for i in range(1, 8)]
    loose = {"atol": 1e-4, "rtol": 1e-4}
    assert clean > 0
    assert_close(llama.score(example), clean, **loose)
    assert_close(
        ma.InputXGradient()(llama, example).scores[0], (gradient * embeddings).sum(1), **loose
    )
    assert_close(
        ma.Occlusion(baseline="zero")(llama, example).scores[0, 1:8], torch.stack(drops), **loose
    )
    assert example.user_text.nonzero().max() == summed[-1]
    assert llama.log_probs(example) == llama.log_probs(example.reading("logit"))


def test_each_target_reads_its_own_position(family):
    model = tiny.model(family)
    example = tiny.example(model, readout=ma.Site("z", [0, 1], heads=2))
    expected = model.read(example, example.readout)[:, example.read_positions].sum()
    assert_close(model.score(example), expected)


def test_deleting_follows_the_token_that_is_read(llama):
    example = llama.example([0, 20, 21, 22, 23], [9], readout=NEURON.narrowed(positions=2))
    drops = ma.Occlusion(baseline="delete")(llama, example).scores[0]
    clean = llama.score(example)
    assert_close(drops[1], clean - llama.read([[0, 21]], NEURON)[0, 0, 1, 0])
    assert_close(drops[2], clean)
    assert not drops[3:].any()


def test_sweeps_mix_readouts_and_stop_at_the_site(llama):
    readouts = ["logit", NEURON, NEURON.narrowed(positions=5), SAE.features(2), ma.Site("embed")]
    examples = [llama.example(PROMPT, " is", readout=readout) for readout in readouts]
    edits = [
        ma.ablate(ma.Site("z", layer, head, positions=[4, 5]))
        for layer in range(3)
        for head in (0, 1)
    ]
    slow = [[llama.under(edit).score(example) for edit in edits] for example in examples]
    assert_close(llama.sweep(examples, edits), torch.tensor(slow))
    alone = [ma.GradELLM()(llama, example).scores for example in examples[:4]]
    assert_close([one.scores for one in ma.attribute(llama, ma.GradELLM(), examples[:4])], alone)
    reached = []
    watched = llama.under(ma.Site("z", 2).edit(reached.append, pointwise=True))
    watched.score(examples[1])
    assert not reached
    watched.score(examples[0])
    assert reached


def test_grad_ellm_uses_the_layers_below_the_site(llama):
    example = llama.example(PROMPT, " is", readout=NEURON)
    grid = ma.GradELLM(depth=1, loosen=False, similarity="attention").by_layer(llama, example)
    assert list(grid.axes["layer"]) == [0, 1]
    w = llama.gradients(example, ma.Site("z", [0, 1], positions=-1))[:, 0]
    pattern = llama.read(example, ma.Site("pattern", [0, 1], positions=-1))[:, 0]
    v = llama.read(example, ma.Site("v", [0, 1])).repeat_interleave(2, dim=2)
    assert_close(grid.scores[0], torch.einsum("lhd,lhp,lphd->lp", w, pattern, v).relu())


@pytest.mark.parametrize("name", ["llama", "bert"])
@pytest.mark.parametrize("thing", contract.METHODS + contract.METRICS, ids=describe)
def test_every_method_and_metric_takes_one(name, thing):
    """With every shortcut it gives what it gives with none, and it depends on the site."""
    model = tiny.model(name)
    position = 5 if name == "llama" else 0

    def outcome(site):
        target = " is" if name == "llama" else 0
        readout = site.narrowed(positions=position)
        example = model.example(PROMPT, target, readout=readout, gold=["blue"])
        return contract.outcome(thing, model, example)

    if isinstance(thing, MEASURE_THE_PREDICTION):
        with pytest.raises(ma.MechattrError, match="measures the prediction|classifier"):
            outcome(NEURON)
        return
    result = outcome(SAE.features(2))
    with model.hooked.hooks(fwd_hooks=[(contract.HOOK, lambda z, hook: z)]):
        slow = outcome(SAE.features(2))
    assert_close(result, slow, atol=1e-3, rtol=1e-3, equal_nan=True)
    blind = (ma.AT2, ma.Attention, ma.Rollout, ma.ValueZeroing, *contract.NEVER_RUN_THE_MODEL)
    assert isinstance(thing, (*blind, ma.LDS)) or not result.equal(outcome(NEURON))


def test_explain_judges_the_activation_and_finds_a_planted_cause(gpt2):
    """Before the first block, a coordinate depends on its own token alone."""
    blue = gpt2.embed(" blue")[0]
    direction = ma.Direction(ma.Site("resid_pre", 0, positions="prompt"), blue, name="blueness")
    explanation = ma.explain(gpt2, PROMPT, readout=direction)
    attribution = explanation.attribution
    assert attribution.labels[attribution.scores[0].argmax()] == " blue"
    assert attribution.target_labels == [f"blueness at {PROMPT}"]
    assert [finding.outcome for finding in explanation.verdict] == ["better"]
    assert not any(score.flags for score in explanation.scores)


def test_circuits_explain_a_site(llama):
    example = llama.example(
        PROMPT, " is", readout=NEURON, counterfactual="The sky is green and the cat"
    )
    exact, quick = (method(llama, [example]).frame() for method in (ma.EdgePatching(), ma.EAPIG()))
    for frame in (exact, quick):
        is_above = frame["destination"].str.match("a2|m2|logits")
        assert frame["score"][is_above].abs().max() < 1e-6 < frame["score"].abs().max()


def test_a_run_explains_a_feature_and_resumes(llama, tmp_path):
    task = ma.Task(readout=SAE.features(2), max_tokens=1)
    runs = [
        ma.run(llama, [PROMPT], methods=[ma.Occlusion()], metrics=metrics, task=task, out=tmp_path)
        for metrics in ([], [ma.Deletion()])
    ]
    example = llama.example(PROMPT, readout=task.readout)
    expected = ma.Deletion()(llama, ma.Occlusion()(llama, example)).value
    assert runs[1].frame().query("not shuffled")["value"].tolist() == pytest.approx([expected])


def test_a_file_keeps_a_neuron_and_names_a_feature(llama, tmp_path):
    for site in (NEURON.narrowed(positions=4), SAE.features(2, positions=4)):
        example = llama.example(PROMPT, " is", readout=site)
        made = ma.Occlusion()(llama, example)
        made.save(tmp_path / "a.json")
        loaded = ma.Attribution.load(tmp_path / "a.json")
        assert (repr(loaded.example.readout), loaded.target_labels) == (
            repr(site),
            made.target_labels,
        )
        assert loaded.visible.equal(made.visible)
        if site.basis:
            with pytest.raises(ma.MechattrError, match="only the name 'resid_post1'"):
                llama.score(loaded.example)
        else:
            assert llama.score(loaded.example) == llama.score(example)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda m: m.example(PROMPT, " is", foil=" a", readout=NEURON), "cannot take a foil"),
        (lambda m: m.example(PROMPT, " is", readout=ma.Site("pattern")), "not one of features"),
        (lambda m: tiny.example(m, readout=NEURON.narrowed(positions=2)), "one target token"),
        (lambda m: m.example(PROMPT, " is", readout=NEURON.narrowed(positions=8)), "in the prompt"),
        (lambda m: m.score(m.example(PROMPT, readout=NEURON.narrowed(features=99))), "0 to 47"),
        (lambda m: ma.GradELLM()(m, m.example(PROMPT, readout=ma.Site("embed"))), "Use Occlusion"),
        (
            lambda m: ma.explain(
                m, PROMPT, readout=NEURON, metrics=[ma.Deletion(follow="prediction")]
            ),
            "Leave out `follow`",
        ),
    ],
)
def test_refusals(llama, ask, message):
    with pytest.raises(ma.MechattrError, match=message):
        ask(llama)
