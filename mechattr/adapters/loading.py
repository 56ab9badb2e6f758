"""From a hub name or a folder to a hooked model, on either TransformerLens generation."""

import contextlib
import functools
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformer_lens
import transformers
from safetensors import SafetensorError

from mechattr.adapters.adapter import Adapter, Hooked
from mechattr.adapters.bridge import BridgeAdapter
from mechattr.adapters.classifier import ClassifierAdapter
from mechattr.adapters.encoder import FAMILIES, HookedClassifier
from mechattr.adapters.hooked import HookedAdapter
from mechattr.support.errors import MechattrError, unknown

_DTYPES = ("float32", "bfloat16", "float16", "float64")
_HAS_HOOKED_TRANSFORMER = "HookedTransformer" in transformer_lens.__all__


def adapt(hooked: Hooked) -> Adapter:
    kinds = {cls.__name__ for cls in type(hooked).__mro__}  # Each generation lacks one of them.
    if "HookedClassifier" in kinds:
        return ClassifierAdapter(hooked)
    if "TransformerBridge" in kinds:
        return BridgeAdapter(hooked)
    if "HookedTransformer" in kinds:
        return HookedAdapter(hooked)
    raise MechattrError(
        f"ma.Model wraps a HookedTransformer or a TransformerBridge, not a "
        f"{type(hooked).__name__}. For a hub name or a folder use ma.load."
    )


def load_hooked(
    name: str | os.PathLike[str],
    device: str | torch.device | None,
    device_map: str | Mapping[str, Any] | None,
    dtype: str | torch.dtype,
    revision: str | None,
    trust_remote_code: bool,
) -> Hooked:
    name, precision = os.fspath(name), str(dtype).removeprefix("torch.")
    if precision not in _DTYPES:
        raise unknown("dtype", dtype, _DTYPES)
    if device_map is not None and (device is not None or _HAS_HOOKED_TRANSFORMER):
        raise MechattrError(
            "A device map needs TransformerLens 4, and takes the place of `device`."
        )
    place = _device(device)
    source = {"revision": revision, "trust_remote_code": trust_remote_code}
    with _explained(name):
        config = transformers.AutoConfig.from_pretrained(name, **source)
        loader = _loader(name, config)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise MechattrError(f"{name} has no tokenizer. Save one there with `save_pretrained`.")
        with torch.random.fork_rng(devices=[]):
            weights, report = loader.from_pretrained(
                name,
                dtype=getattr(torch, precision),
                attn_implementation="eager",
                device_map=device_map,
                use_safetensors=True,
                output_loading_info=True,
                **source,
            )
            if report["missing_keys"]:
                missing = ", ".join(sorted(report["missing_keys"])[:3])
                raise MechattrError(f"{name} lacks weights that would be left random: {missing}.")
            if any(weight.is_meta for weight in weights.parameters()):
                raise MechattrError(
                    f"The device map leaves part of {name} offloaded, where hooks and gradients "
                    "cannot reach it. Use more GPUs, or dtype='bfloat16'."
                )
            hooked = hook_up(weights if device_map is not None else weights.to(place), tokenizer)
    hooked.cfg.source, hooked.cfg.revision = name, _commit(name, revision)  # Runs record them.
    return hooked


@functools.lru_cache(maxsize=1)
def load_masked_lm(name: str) -> tuple[Any, Any]:
    """A plain masked language model and its tokenizer, to propose replacement tokens."""
    with _explained(name), torch.random.fork_rng(devices=[]):
        weights = transformers.AutoModelForMaskedLM.from_pretrained(name, use_safetensors=True)
        return weights.eval(), transformers.AutoTokenizer.from_pretrained(name)


def hook_up(weights: Any, tokenizer: Any) -> Any:
    """The hooked form of a Hugging Face model, which it may take over."""
    if weights.config.model_type in FAMILIES:
        return HookedClassifier(weights, tokenizer)
    adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    if _HAS_HOOKED_TRANSFORMER:
        hooked = _hooked_transformer(weights, tokenizer)
    else:
        from transformer_lens.model_bridge import TransformerBridge

        name = weights.name_or_path or "model"
        hooked = TransformerBridge.boot_transformers(name, hf_model=weights, tokenizer=tokenizer)
    hooked.cfg.default_prepend_bos = adds_bos
    return hooked.eval()


def _commit(name: str, revision: str | None) -> str | None:
    """The hub commit that was loaded, which names the folder that its files are cached in."""
    config = transformers.utils.cached_file(
        name, "config.json", revision=revision, local_files_only=True
    )
    return None if Path(name).is_dir() else Path(config).parent.name


def _device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise MechattrError(f"Cannot use device {device!r}: {reason}. Try 'cpu'.") from None


def _loader(name: str, config: Any) -> Any:
    architecture = (config.architectures or [config.model_type])[0]
    is_classifier = architecture.endswith("ForSequenceClassification")
    if is_classifier and config.model_type in FAMILIES and config.num_labels > 1:
        return transformers.AutoModelForSequenceClassification
    if not config.is_encoder_decoder and config.model_type not in FAMILIES and not is_classifier:
        return transformers.AutoModelForCausalLM
    raise MechattrError(
        f"{name} is a {architecture}. Choose a causal language model, or a DistilBERT, BERT or "
        "RoBERTa sequence classifier with at least two classes."
    )


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, NotImplementedError, SafetensorError) as error:
        reason = " ".join(str(error).splitlines()[:2])[:400]
        advice = (
            "The folder must hold config.json, safetensors weights and a tokenizer."
            if Path(name).is_dir()
            else "Give a folder, or a hub name such as openai-community/gpt2."
        )
        raise MechattrError(f"Cannot load the model {name!r}. {advice} ({reason})") from error


def _hooked_transformer(weights: Any, tokenizer: Any) -> Any:
    """TransformerLens 3.9 takes only names on its own list, so convert by architecture instead."""
    from transformer_lens import loading_from_pretrained as loading

    config = weights.config
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        described = type(config).from_dict(config.to_dict())
        described.architectures = [type(weights).__name__]
        described.n_ctx = config.max_position_embeddings
        if config.model_type == "gemma2":  # Known there by name only; it is Mistral and `_gemma2`.
            described.architectures, described.hidden_act = ["MistralForCausalLM"], "gelu"
        described.save_pretrained(folder)
        cfg = loading.get_pretrained_model_config(
            folder, device=weights.device, dtype=weights.dtype
        )
        changes = {"n_ctx": config.max_position_embeddings, "tokenizer_name": None}
        if config.model_type == "gemma2":
            changes |= _gemma2(config)
        cfg = type(cfg).from_dict(cfg.to_dict() | changes)
        hooked = transformer_lens.HookedTransformer(cfg, tokenizer)
        state = loading.get_pretrained_state_dict(folder, cfg, weights, dtype=weights.dtype)
    hooked.load_state_dict(state, strict=False)
    probe = torch.arange(1, 9, device=weights.device)[None]
    with torch.no_grad():
        theirs, ours = weights.eval()(probe).logits, hooked.eval()(probe)
    if (theirs - ours).abs().max() > max(
        1e-3, 32 * torch.finfo(ours.dtype).eps
    ) * theirs.abs().max():
        raise MechattrError("TransformerLens 3.9 converts this model wrongly. Upgrade it to 4.x.")
    return hooked


def _gemma2(config: Any) -> dict[str, Any]:
    return {
        "original_architecture": "Gemma2ForCausalLM",
        "act_fn": config.hidden_activation,
        "attn_scale": config.query_pre_attn_scalar**0.5,
        "attn_types": ["local" if "sliding" in kind else "global" for kind in config.layer_types],
        "attn_scores_soft_cap": config.attn_logit_softcapping,
        "output_logits_soft_cap": config.final_logit_softcapping,
        "use_normalization_before_and_after": True,
        "final_rms": True,
    }
