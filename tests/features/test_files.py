"""Against SAELens and sparsify, on files that they wrote."""

import functools
import json
import pickle
import shutil

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny
from tests.features.planted import LAYER, STREAM, Planted, llama_run, pair

HOOK = f"blocks.{LAYER}.hook_resid_post"
LOOSE = {"atol": 1e-4, "rtol": 1e-4}

# Random weights fit no model.
load = functools.partial(ma.Dictionary.load, may_fit_poorly=True)
wrap = functools.partial(ma.Dictionary, may_fit_poorly=True)


def randomised(module):
    rng = torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        values = 0.3 * torch.randn(weight.shape, generator=rng)
        weight.data = values.abs() if name == "threshold" else values
    return module


def saelens(kind="Standard", metadata=None, **settings):
    library = pytest.importorskip("sae_lens")
    about = library.saes.sae.SAEMetadata(**{"hook_name": HOOK} | (metadata or {}))
    config = getattr(library, f"{kind}SAEConfig")(d_in=32, d_sae=48, metadata=about, **settings)
    with torch.random.fork_rng():
        return randomised(getattr(library, f"{kind}SAE")(config))


def agrees(llama, dictionary, encode, decode, at="stream"):
    """In its features, its error, an ablation and its gradients, with the peer inside the model."""
    example = pair(llama)
    x = llama_run(example, at=at)[1]
    features = encode(x).detach()
    error = (x - decode(features)).detach()
    chosen = features.abs().sum(dim=0).topk(3).indices

    def through(edited):
        encode(x)  # A peer that normalises keeps the scale for one decoding.
        return llama_run(example, lambda _: decode(edited) + error, at)[0]

    live = features.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(through(live), live)
    assert_close(llama.read(example, dictionary.features())[0], features, **LOOSE)
    assert_close(llama.read(example, dictionary.features(chosen))[0], features[:, chosen], **LOOSE)
    assert_close(llama.read(example, dictionary.error())[0], error, **LOOSE)
    assert_close(llama.gradients(example, dictionary.features())[0], gradient, **LOOSE)
    ablated = llama.under(ma.ablate(dictionary.features(chosen))).score(example)
    assert_close(ablated, through(features.index_fill(1, chosen, 0)), **LOOSE)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Standard", {}),
        ("Standard", {"apply_b_dec_to_input": False}),
        ("Standard", {"normalize_activations": "layer_norm"}),
        ("Gated", {}),
        ("JumpReLU", {"normalize_activations": "constant_norm_rescale"}),
        ("TopK", {"k": 5}),
        ("TopK", {"k": 5, "rescale_acts_by_decoder_norm": True}),
        ("AbsTopK", {"k": 5}),
    ],
)
def test_saelens_objects_and_files(llama, tmp_path, kind, settings):
    sae = saelens(kind, **settings)
    sae.save_model(tmp_path)
    loaded = load(tmp_path)
    assert loaded.site == STREAM
    for dictionary in (loaded, wrap(STREAM, sae.encode, sae.decode)):
        agrees(llama, dictionary, sae.encode, sae.decode)


@pytest.mark.peer
def test_saelens_at_the_heads(llama, tmp_path):
    hook = f"blocks.{LAYER}.attn.hook_z"
    sae = saelens(metadata={"hook_name": hook}, reshape_activations="hook_z")
    sae.save_model(tmp_path)
    for dictionary in (wrap(hook, sae.encode, sae.decode), load(tmp_path)):
        agrees(
            llama,
            dictionary,
            lambda x: sae.encode(x.view(-1, 4, 8)),
            lambda features: sae.decode(features).flatten(1),
            at="heads",
        )


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore:\nThis SAE has non-empty")
@pytest.mark.parametrize("centred", [True, False])
def test_saelens_says_whether_its_activations_were_centred(gpt2, tmp_path, centred):
    options = {"model_from_pretrained_kwargs": {"center_writing_weights": centred}}
    sae = saelens(metadata={"model_name": "gpt2-small", **options})
    sae.save_model(tmp_path)
    x = gpt2.read("The sky is", STREAM)
    expected = sae.encode(x - centred * x.mean(dim=-1, keepdim=True))
    for dictionary in (wrap(HOOK, sae.encode, sae.decode), load(tmp_path)):
        assert_close(gpt2.read("The sky is", dictionary.features()), expected, **LOOSE)


@pytest.mark.peer
@pytest.mark.parametrize("activation", ["topk", "groupmax"])
def test_sparsify_files(llama, tmp_path, activation):
    library = pytest.importorskip("sparsify")
    config = library.SparseCoderConfig(activation=activation, num_latents=48, k=4)
    with torch.random.fork_rng():
        sae = randomised(library.SparseCoder(32, config))
    sae.save_to_disk(tmp_path / f"layers.{LAYER}")

    def encode(x):
        values, indices, _ = sae.encode(x)
        return torch.zeros(len(x), 48).scatter(1, indices, values)

    dictionary = load(tmp_path, f"layers.{LAYER}")
    agrees(llama, dictionary, encode, lambda features: features @ sae.W_dec + sae.b_dec)


@pytest.mark.peer
def test_a_normalisation_that_is_not_folded_needs_its_factor(llama, tmp_path):
    sae = saelens(normalize_activations="expected_average_only_in")
    sae.save_model(tmp_path)
    for attempt in (lambda: load(tmp_path), lambda: wrap(STREAM, sae.encode, sae.decode)):
        with pytest.raises(ma.MechattrError, match="norm_factor|Fold it"):
            attempt()
    sae.fold_activation_norm_scaling_factor(0.54)
    for dictionary in (load(tmp_path, norm_factor=0.54), wrap(STREAM, sae.encode, sae.decode)):
        agrees(llama, dictionary, sae.encode, sae.decode)


def write_sparsify(folder, **settings):
    own = Planted.random()
    folder.mkdir(parents=True)
    (folder / "cfg.json").write_text(json.dumps({"k": 4, "d_in": 32} | settings))
    tensors = {"encoder.weight": own.W_enc.T.contiguous(), "encoder.bias": own.b_enc}
    tensors |= {"W_dec": own.W_dec, "b_dec": own.b_dec}
    safetensors.torch.save_file(tensors, folder / "sae.safetensors")
    return folder


@pytest.mark.peer
def test_signed_top_k_is_by_size(llama, tmp_path):
    sae = saelens("AbsTopK", k=4)
    for name, weight in vars(Planted.random()).items():
        getattr(sae, name).data = weight
    dictionary = load(write_sparsify(tmp_path / f"layers.{LAYER}", signed=True))
    x = llama.read("The sky is", STREAM)
    assert_close(llama.read("The sky is", dictionary.features()), sae.encode(x), **LOOSE)
    assert (sae.encode(x) < 0).any()


@pytest.mark.parametrize("module", ["mlp", "self_attn"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma3", "olmo2", "granite", "bloom"])
def test_a_modules_dictionary_reads_its_own_output_or_is_refused(tmp_path, name, module):
    if not tiny.IS_BRIDGE and name in ("gemma3", "olmo2", "granite"):
        pytest.skip("TransformerLens 3.9 refuses it")
    (weights, model), ids = tiny.pair(name), torch.arange(7, 15)
    sae = load(write_sparsify(tmp_path / f"layers.1.{module}"))
    if name != "llama":
        with pytest.raises(ma.MechattrError, match="module's own output"):
            model.read([ids], sae.features())
        return
    seen, own = [], getattr(weights.model.layers[1], module)
    with own.register_forward_hook(lambda _, __, x: seen.append(x[0] if type(x) is tuple else x)):
        weights(ids[None])
    assert_close(model.read([ids], sae.site)[0], seen[0], **LOOSE)
    assert model.read([ids], sae.features()).any()


def write_gemma_scope(folder, file="params.npz"):
    planted, threshold = Planted.random(), torch.linspace(0, 0.5, 40)
    folder.mkdir(parents=True)
    arrays = vars(planted) | {"threshold": threshold}
    if file == "params.npz":
        np.savez(folder / file, **{name: tensor.numpy() for name, tensor in arrays.items()})
    else:
        safetensors.torch.save_file({name.lower(): x for name, x in arrays.items()}, folder / file)
    return planted, threshold


@pytest.mark.parametrize(
    ("path", "file", "site"),
    [
        ("gemma-scope-2b-pt-res/layer_1/width_16k/average_l0_7", "params.npz", STREAM),
        (
            "gemma-scope-2b-pt-mlp/layer_2/width_16k/average_l0_7",
            "params.npz",
            ma.Site("mlp_out", 2),
        ),
        ("gemma-scope-9b-pt-att/layer_0/width_16k/average_l0_7", "params.npz", ma.Site("z", 0)),
        ("gemma-scope-2b-pt-res/embedding/width_4k/average_l0_6", "params.npz", ma.Site("embed")),
        ("gemma-scope-2-1b-pt/resid_post/layer_1_width_16k_l0_big", "params.safetensors", STREAM),
        (
            "gemma-scope-2-1b-pt/attn_out/layer_2_width_16k_l0_big",
            "params.safetensors",
            ma.Site("z", 2),
        ),
    ],
)
def test_gemma_scope_files(llama, tmp_path, path, file, site):
    planted, threshold = write_gemma_scope(tmp_path / path, file)

    scale = 32**0.5 if "embedding" in path else 1  # Those saw the embedding before its scaling.

    def encode(x):
        p = x / scale @ planted.W_enc + planted.b_enc
        return p.relu() * (p > threshold)

    assert load(tmp_path / path / file).site == site
    agrees(llama, load(tmp_path / path, site=STREAM), encode, lambda a: scale * planted.decode(a))


def write_early_saelens(folder, **changes):
    """As the first dictionaries for GPT-2 are stored."""
    config = {"model_name": "gpt2-small", "hook_point": "blocks.2.hook_resid_pre", "d_in": 32}
    config |= {"hook_point_head_index": None} | changes
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cfg.json").write_text(json.dumps(config))
    safetensors.torch.save_file(vars(Planted.random()), folder / "sae_weights.safetensors")


def test_gpt2s_first_dictionaries_are_centred_and_come_from_a_hub(gpt2, tmp_path, monkeypatch):
    write_early_saelens(tmp_path / "hub" / "blocks.2.hook_resid_pre")
    (tmp_path / "hub" / "other.pt").write_bytes(b"")

    def download(repository, revision, allow_patterns):
        assert (repository, revision) == ("someone/saes", "v1")
        for file in (tmp_path / "hub").rglob("*"):
            if (name := file.relative_to(tmp_path / "hub").as_posix()) in allow_patterns:
                (tmp_path / "cache" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, tmp_path / "cache" / name)
        return str(tmp_path / "cache")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    x = gpt2.read("The sky is", ma.Site("resid_pre", 2))
    for centre, given in ((None, x - x.mean(dim=-1, keepdim=True)), (False, x)):
        sae = load("someone/saes", "blocks.2.hook_resid_pre", revision="v1", centre=centre)
        assert_close(gpt2.read("The sky is", sae.features()), Planted.random().encode(given))


def test_nothing_is_centred_where_the_norms_would_not_undo_it(llama, tmp_path):
    options = {"center_writing_weights": True}
    write_early_saelens(tmp_path, model_name="llama", model_from_pretrained_kwargs=options)
    x = llama.read("The sky is", ma.Site("resid_pre", 2))
    assert_close(llama.read("The sky is", load(tmp_path).features()), Planted.random().encode(x))


def test_a_folder_that_is_not_cached_and_a_damaged_archive(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: True)
    with pytest.raises(ma.MechattrError, match="not cached, and the hub is set to be offline"):
        load("someone/saes", "layer_3")
    np.savez_compressed(file := tmp_path / "params.npz", W_enc=np.arange(9999.0))
    file.write_bytes(file.read_bytes()[:70] + b"\xff" * 20 + file.read_bytes()[90:])
    with pytest.raises(ma.MechattrError, match="file is damaged"):
        load(tmp_path)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("It was unpickled",)


def test_nothing_is_unpickled(tmp_path):
    (tmp_path / "sae.pt").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ma.MechattrError, match="pickled ones"):
        load(tmp_path)
    np.savez(tmp_path / "params.npz", W_enc=np.array([Trap()], dtype=object))
    with pytest.raises(ma.MechattrError, match="Object arrays"):
        load(tmp_path)


def resaved(folder, **changes):
    tensors = {name: x for name, x in (vars(Planted.random()) | changes).items() if x is not None}
    safetensors.torch.save_file(tensors, folder / "sae_weights.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "cfg.json").unlink(), "cfg.json"),
        (lambda f: (f / "cfg.json").write_text("[1"), "Expecting"),
        (lambda f: (f / "cfg.json").write_text("[]"), "Cannot load"),
        (lambda f: (f / "sae_weights.safetensors").write_bytes(b"version 1"), "header"),
        (lambda f: resaved(f, b_enc=None), "no 'b_enc'"),
        (lambda f: resaved(f, W_dec=torch.zeros(32, 40)), r"W_dec is \[32, 40\]"),
        (lambda f: resaved(f, b_dec=torch.full([32], torch.nan)), "NaN"),
        (lambda f: write_early_saelens(f, architecture="transcoder"), "a transcoder"),
        (lambda f: write_early_saelens(f, architecture="temporal"), "architecture is 'temporal'"),
        (lambda f: write_early_saelens(f, architecture="topk", k=99), "k=99"),
        (lambda f: write_early_saelens(f, activation_fn="tanh-relu"), "activation is"),
        (lambda f: write_early_saelens(f, hook_point="blocks.0.ln1.hook_scale"), "which site"),
        (lambda f: write_early_saelens(f, hook_point="blocks.0.mlp.hook_post"), "has 48 in this"),
        (lambda f: write_early_saelens(f, hook_point="blocks.9.hook_resid_pre"), "no layer 9"),
        (lambda f: write_early_saelens(f, k=4), "a `k`, but no `architecture`"),
        (lambda f: write_early_saelens(f, normalize_activations=True), "`norm_factor`"),
        (lambda f: write_early_saelens(f, normalize_activations="covariance_whitening"), "whiten"),
        (lambda f: write_early_saelens(f, model_from_pretrained_kwargs="none"), "wrong type"),
        (lambda f: write_early_saelens(f, hook_point=3), "wrong type"),
        (lambda f: write_early_saelens(f, architecture="topk", k=[4]), "wrong type"),
        (lambda f: shutil.rmtree(f), "no such folder"),
        (
            lambda f: ((f / "sae_weights.safetensors").unlink(), write_early_saelens(f / "a")),
            "folders a",
        ),
    ],
)
def test_bad_files_name_the_cause(llama, tmp_path, damage, message):
    write_early_saelens(folder := tmp_path / "sae")
    damage(folder)
    with pytest.raises(ma.MechattrError, match=message):
        llama.read("The sky", load(folder).features())
