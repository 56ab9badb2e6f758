"""The files that SAELens, Gemma Scope and sparsify write, and what they say of their site."""

import json
import math
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import huggingface_hub
import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from mechattr.core.site import IN_THE_STREAM, Site, kind_of
from mechattr.features.coder import Scaling, Weights
from mechattr.support.errors import MechattrError
from mechattr.support.files import PathLike
from mechattr.support.numbers import widen

Settings = Mapping[str, Any]
_CONFIG = "cfg.json"
_SAELENS, _SPARSIFY = "sae_weights.safetensors", "sae.safetensors"
_GEMMA_SCOPE = ("params.npz", "params.safetensors")
_WEIGHTS = (_SAELENS, _SPARSIFY, *_GEMMA_SCOPE)
_NO_TRANSCODERS = "it is a transcoder, which reads one site and writes another"


@dataclass(frozen=True)
class Stored:
    weights: Weights
    settings: Settings
    site: Site | None
    where: str

    @property
    def is_of_a_module(self) -> bool:
        """Whether its site is told from a Hugging Face module's name, and not a hook point's."""
        name = self.settings.get("hook_name") or self.settings.get("hook_point") or ""
        return bool(self.settings) and "hook_" not in name

    def require_site(self) -> Site:
        if self.site is None:
            raise MechattrError(
                f"Cannot tell which site {self.where} is for. Give it, as in "
                "site=ma.Site('resid_post', layers=12)."
            )
        return self.site


def read(
    source: PathLike, folder: str | None, revision: str | None, norm_factor: float | int | None
) -> Stored:
    where = Path(source, folder or "")
    try:
        file = _weights_file(where if Path(source).exists() else _fetched(source, folder, revision))
        # A hub's cache puts a commit's hash between the repository and the folder.
        path = (file.absolute().parent if Path(source).exists() else where).as_posix()
        if file.name == _SAELENS:
            settings = _flat(json.loads((file.parent / _CONFIG).read_bytes()))
            weights, site = _saelens(_tensors(file), settings), _site_of_hook(settings)
        elif file.name == _SPARSIFY:
            settings = json.loads((file.parent / _CONFIG).read_bytes())
            weights, site = _sparsify(_tensors(file), settings), _site_of_module(path)
        else:
            settings, weights, site = {}, _gemma_scope(_tensors(file), path), _site_in_scope(path)
        if site is not None:
            expects_centring(settings, site)  # So that a fault in those settings shows here.
        weights = _with_factor(weights.check(), settings, norm_factor)
        return Stored(weights, settings, site, str(where))
    except (AttributeError, TypeError):
        reason = f"a setting in its {_CONFIG} is of the wrong type"
    except (zlib.error, zipfile.BadZipFile, EOFError):
        reason = "its weights' file is damaged, so fetch it again"
    except KeyError as error:
        reason = f"it has no {error}"
    except (
        MechattrError,
        OSError,
        ValueError,
        safetensors.SafetensorError,
    ) as error:
        reason = " ".join(str(error).splitlines()[:3]).rstrip(".")
    raise MechattrError(
        f"Cannot load a dictionary from {where}: {reason}. Give a folder, or a hub repository and "
        f"a folder in it, with one of {', '.join(_WEIGHTS)}. For any other, pass its `encode` and "
        "`decode` to ma.Dictionary."
    )


def unfolded_normalisation(settings: Settings) -> str | None:
    """SAELens sets it to "none" once it is in the weights. Early releases wrote a boolean."""
    kind = settings.get("normalize_activations") or "none"
    if kind in get_args(Scaling):
        return None
    return "expected_average_only_in" if kind is True else str(kind)


def _with_factor(weights: Weights, settings: Settings, factor: float | int | None) -> Weights:
    unfolded = unfolded_normalisation(settings)
    if unfolded not in (None, "expected_average_only_in"):
        raise MechattrError(f"it was trained with {unfolded!r}, which is not in its weights")
    if factor is None and unfolded:
        raise MechattrError(
            "it was trained on activations times a factor that is not in its files. Give that as "
            "`norm_factor`; SAELens lists it as norm_scaling_factor"
        )
    if factor is not None and not 0 < factor < math.inf:
        raise MechattrError(f"`norm_factor` must be above 0, and is {factor}")
    return weights if factor is None else weights.for_inputs_times(float(factor))


def settings_of(autoencoder: object) -> Settings:
    """The settings of a SAELens object, as its files would give them."""
    to_dict = getattr(getattr(autoencoder, "cfg", None), "to_dict", None)
    return _flat(to_dict()) if to_dict else {}


def expects_centring(settings: Settings, site: Site) -> bool:
    """The first dictionaries for GPT-2 name no options: they had TransformerLens's defaults."""
    options = settings.get("model_from_pretrained_kwargs")
    is_early = options is None and settings.get("model_name") in ("gpt2", "gpt2-small")
    is_centred = is_early or (options or {}).get("center_writing_weights", False)
    return bool(is_centred) and site.kind in IN_THE_STREAM


def _fetched(repository: PathLike, folder: str | None, revision: str | None) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(repository)):
        raise MechattrError("there is no such folder")
    wanted = [Path(folder or "", name).as_posix() for name in (_CONFIG, *_WEIGHTS)]
    root = huggingface_hub.snapshot_download(
        str(repository), revision=revision, allow_patterns=wanted
    )
    if not Path(root, folder or "").exists():
        if huggingface_hub.is_offline_mode():
            raise MechattrError("that folder is not cached, and the hub is set to be offline")
        raise MechattrError("that folder is not in the repository, or the hub cannot be reached")
    return Path(root, folder or "")


def _weights_file(place: Path) -> Path:
    if place.is_file() and (place.name in _WEIGHTS or place.suffix == ".npz"):
        return place
    if file := next((place / name for name in _WEIGHTS if (place / name).is_file()), None):
        return file
    inside = sorted({one.parent.name for name in _WEIGHTS for one in place.glob(f"*/{name}")})
    if inside:
        raise MechattrError(f"it holds several, so name one of the folders {', '.join(inside)}")
    raise MechattrError("no weights are there, and pickled ones (.pt) are never opened")


def _tensors(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".npz":
        with np.load(file, allow_pickle=False) as arrays:
            stored = {name: torch.from_numpy(arrays[name]) for name in arrays}
    else:
        stored = safetensors.torch.load_file(file)
    return {name: widen(one) for name, one in stored.items() if one.is_floating_point()}


def _flat(config: Any) -> Settings:
    """SAELens 6 moved what is about the model into `metadata`."""
    return {**config, **(config.get("metadata") or {})}


def _weights(W_enc: Tensor, b_enc: Tensor, given: Mapping[str, Tensor], **others: Any) -> Weights:
    """A plain ReLU unless `others` say more."""
    usual: dict[str, Any] = {
        "offset": given["b_dec"],
        "gain": torch.ones_like(b_enc),
        "b_gate": b_enc,
        "threshold": torch.full_like(b_enc, -math.inf),
    }
    return Weights(W_enc, b_enc, given["W_dec"], given["b_dec"], **usual | others)


def _saelens(given: dict[str, Tensor], settings: Settings) -> Weights:
    kind, others = settings.get("architecture", "standard"), dict[str, Any]()
    function = settings.get("activation_fn_str") or settings.get("activation_fn") or "relu"
    if function == "topk":
        settings = {**settings, **settings["activation_fn_kwargs"]}
        kind = "abstopk" if settings.get("signed") else "topk"
    elif "k" in settings and "architecture" not in settings:
        raise MechattrError(f"its {_CONFIG} has a `k`, but no `architecture` to say how it is used")
    elif function != "relu":
        raise MechattrError(f"its activation is {function!r}")
    if not settings.get("apply_b_dec_to_input", True):
        others["offset"] = torch.zeros_like(given["b_dec"])
    if settings.get("normalize_activations") in get_args(Scaling):
        others["scaling"] = settings["normalize_activations"]
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in given:
            given["W_dec"] = given["W_dec"] * given[name][:, None]
    if kind == "gated":
        others |= {"gain": given["r_mag"].exp(), "b_gate": given["b_gate"]}
        others["threshold"] = torch.zeros_like(given["b_gate"])
        return _weights(given["W_enc"], given["b_mag"], given, **others)
    if kind == "jumprelu":
        others["threshold"] = given["threshold"]
    elif kind in ("topk", "abstopk"):
        others |= {"selection": kind, "k": int(settings["k"])}
        if settings.get("rescale_acts_by_decoder_norm"):
            norms = given["W_dec"].norm(dim=1)
            others["gain"], given["b_enc"] = norms, given["b_enc"] * norms
            given["W_dec"] = given["W_dec"] / norms.masked_fill(norms == 0, 1)[:, None]
    elif kind != "standard":
        is_transcoder = "transcoder" in kind
        raise MechattrError(_NO_TRANSCODERS if is_transcoder else f"its architecture is {kind!r}")
    return _weights(given["W_enc"], given["b_enc"], given, **others)


def _sparsify(given: dict[str, Tensor], settings: Settings) -> Weights:
    if settings.get("transcode") or settings.get("skip_connection"):
        raise MechattrError(_NO_TRANSCODERS)
    selection = settings.get("activation", "topk")
    if selection not in ("topk", "groupmax"):
        raise MechattrError(f"its activation is {selection!r}")
    if settings.get("signed") and selection == "topk":
        selection = "abstopk"
    others = {"selection": selection, "k": int(settings["k"])}
    return _weights(given["encoder.weight"].T, given["encoder.bias"], given, **others)


def _gemma_scope(given: dict[str, Tensor], path: str) -> Weights:
    if re.search(r"gemma-scope.*(transcoder|clt)", path):
        raise MechattrError(_NO_TRANSCODERS)
    given = {name.replace("w_", "W_"): tensor for name, tensor in given.items()}
    others = {"threshold": given["threshold"], "offset": torch.zeros_like(given["b_dec"])}
    weights = _weights(given["W_enc"], given["b_enc"], given, **others)
    if _site_in_scope(path) == Site("embed"):  # They saw embeddings before the model scales them.
        return weights.check().for_inputs_times(len(weights.W_enc) ** -0.5)
    return weights


def _site_of_hook(settings: Settings) -> Site | None:
    name = settings.get("hook_name") or settings.get("hook_point") or ""
    name = re.sub(r"^(blocks\.\d+)\.hook_in$", r"\1.hook_resid_pre", name)
    name = re.sub(r"^(blocks\.\d+)\.hook_out$", r"\1.hook_resid_post", name)
    if kind_of(name) == name:
        return _site_of_module(name)
    return Site(name, heads=settings.get("hook_head_index", settings.get("hook_point_head_index")))


def _site_of_module(path: str) -> Site | None:
    """From the name of the Hugging Face module whose output it reads."""
    if re.search(r"(embed_tokens|embed_in|wte)$", path):
        return Site("embed")
    if not (
        match := re.search(r"\b(?:layers|h)\.(\d+)(?:\.(mlp|attn|self_attn|attention))?$", path)
    ):
        return None
    return Site({None: "resid_post", "mlp": "mlp_out"}.get(match[2], "attn_out"), int(match[1]))


def _site_in_scope(path: str) -> Site | None:
    """As in gemma-scope-2b-pt-res/layer_12/..., or gemma-scope-2-1b-pt/resid_post/layer_12_..."""
    if re.search(r"-res[^/]*/(.*/)?embedding/", path):
        return Site("embed")
    if not (match := re.search(r"gemma-scope.*[-/](res|mlp|att)[^/]*/(?:.*/)?layer_(\d+)", path)):
        return None
    return Site({"res": "resid_post", "mlp": "mlp_out", "att": "z"}[match[1]], int(match[2]))
