"""From a hub name or a folder to a hooked model, on either TransformerLens generation."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from mechattr.adapters.adapter import Hooked
from mechattr.adapters.classifier import FAMILIES
from mechattr.adapters.converting import HAS_HOOKED_TRANSFORMER, hook_up
from mechattr.support.errors import MechattrError, unknown

_DTYPES = ("float32", "bfloat16", "float16", "float64")
_ONE_PLACE = "A device map needs TransformerLens 4, and takes the place of `device`."


def load_hooked(
    name: str | os.PathLike[str],
    device: str | torch.device | None,
    device_map: str | Mapping[str, Any] | None,
    dtype: str | torch.dtype,
    revision: str | None,
    trust_remote_code: bool,
) -> Hooked:
    if device_map is not None and HAS_HOOKED_TRANSFORMER:
        raise MechattrError(_ONE_PLACE)
    weights, tokenizer = load_plain(name, device, device_map, dtype, revision, trust_remote_code)
    with torch.random.fork_rng(devices=[]):
        hooked = hook_up(weights, tokenizer)
    name = os.fspath(name)
    source = os.path.abspath(name) if os.path.isdir(name) else name
    hooked.cfg.source, hooked.cfg.revision = source, _commit(name, revision)  # Runs record them.
    return hooked


def load_plain(
    name: str | os.PathLike[str],
    device: str | torch.device | None,
    device_map: str | Mapping[str, Any] | None,
    dtype: str | torch.dtype,
    revision: str | None,
    trust_remote_code: bool,
) -> tuple[Any, Any]:
    """The Hugging Face model and its tokenizer."""
    name, precision = os.fspath(name), str(dtype).removeprefix("torch.")
    if precision not in _DTYPES:
        raise unknown("dtype", dtype, _DTYPES)
    if device_map is not None and device is not None:
        raise MechattrError(_ONE_PLACE)
    place = _device(device)
    source = {"revision": revision, "trust_remote_code": trust_remote_code}
    with _explained(name), _no_loading_bar():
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
    return (weights if device_map is not None else weights.to(place)).eval(), tokenizer


@functools.lru_cache(maxsize=1)
def load_masked_lm(name: str) -> tuple[Any, Any]:
    """A plain masked language model and its tokenizer, to propose replacement tokens."""
    with _explained(name), _no_loading_bar(), torch.random.fork_rng(devices=[]):
        weights = transformers.AutoModelForMaskedLM.from_pretrained(name, use_safetensors=True)
        return weights.eval(), transformers.AutoTokenizer.from_pretrained(name)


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
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder:
        reason = "Encoder-decoders are not supported. "
    elif not architecture.endswith("ForSequenceClassification"):
        if not is_encoder:
            return transformers.AutoModelForCausalLM
        reason = ""
    elif is_encoder and config.model_type not in FAMILIES:
        reason = f"There are no hook points for {config.model_type} encoders. "
    else:
        return transformers.AutoModelForSequenceClassification
    raise MechattrError(
        f"{name} is a {architecture}. {reason}Choose a causal language model, or a sequence "
        "classifier on one or on DistilBERT, BERT or RoBERTa."
    )


@contextlib.contextmanager
def _no_loading_bar() -> Iterator[None]:
    """The hub's bar for a download is another, and stays."""

    def hidden(factory: Any, arguments: Any, options: Any) -> Any:
        return factory(*arguments, **options | {"disable": True})

    usual = transformers.utils.logging.set_tqdm_hook(hidden)
    try:
        yield
    finally:
        transformers.utils.logging.set_tqdm_hook(usual)


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, NotImplementedError, SafetensorError) as error:
        reason = " ".join(str(error).split())[:600]
        raise MechattrError(
            f"Cannot load the model {name!r}. {_advice(name, error)} ({reason})"
        ) from error


def _advice(name: str, error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return (
            "It comes with code of its own. Read that, and then allow it with "
            "trust_remote_code=True, or --trust-remote-code."
        )
    if isinstance(error, ImportError):
        return (
            "It needs a package that is missing, as quantised models do. Install that, or load the "
            "unquantised model."
        )
    if Path(name, "adapter_config.json").exists():
        return (
            "It is a PEFT adapter, and no whole model. Load it with peft, call "
            "`merge_and_unload()`, and save that with its tokenizer."
        )
    if Path(name).is_dir():
        return "The folder must hold config.json, safetensors weights and a tokenizer."
    return "Give a folder, or a hub name such as openai-community/gpt2."
