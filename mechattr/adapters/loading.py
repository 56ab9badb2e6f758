"""From a hub name, a folder or a model in memory to a hooked model."""

import contextlib
import copy
import dataclasses
import functools
import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open

from mechattr.adapters import classifier, seq2seq
from mechattr.adapters.adapter import Hooked
from mechattr.adapters.borrowing import Loan, unwrapped
from mechattr.adapters.converting import (
    DTYPES,
    HAS_HOOKED_TRANSFORMER,
    borrow,
    differ,
    hook_up,
    plain_logits,
    trial_ids,
)
from mechattr.adapters.linear import lay_out_by_rows
from mechattr.support.batches import is_out_of_memory
from mechattr.support.errors import MechattrError, unknown

_ONE_PLACE = "A device map needs TransformerLens 4, and takes the place of `device`."
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_HEAD = re.compile(r"(classifier|score)(\.out_proj)?\.weight")


@dataclasses.dataclass(frozen=True)
class Options:
    """Those of `ma.load` that say which files to read, and where the weights go."""

    device: str | torch.device | None = None
    device_map: str | Mapping[str, Any] | None = None
    dtype: str | torch.dtype | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    ungroup: bool = False

    @property
    def source(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


def load_hooked(name: Any, tokenizer: Any, options: Options) -> Hooked:
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase | None):
        raise MechattrError(
            f"`tokenizer` is a {type(tokenizer).__name__}. Give one from AutoTokenizer."
        )
    if not isinstance(name, str | os.PathLike):
        return _in_memory(name, tokenizer, options)
    if options.device_map is not None and HAS_HOOKED_TRANSFORMER:
        raise MechattrError(_ONE_PLACE)
    name = os.fspath(name)
    weights, tokenizer = load_plain(name, options, copy.deepcopy(tokenizer))
    is_adapter = hasattr(weights, "peft_config")
    if not HAS_HOOKED_TRANSFORMER:
        lay_out_by_rows(weights)
    with torch.random.fork_rng(devices=[]):
        if is_adapter and not HAS_HOOKED_TRANSFORMER:
            hooked = borrow(weights, tokenizer)
        else:
            hooked = hook_up(weights.merge_and_unload() if is_adapter else weights, tokenizer)
    source = os.path.abspath(name) if os.path.isdir(name) else name
    commit = _commit(name, "adapter_config.json" if is_adapter else "config.json", options.revision)
    hooked.cfg.source, hooked.cfg.revision = source, commit  # Runs record them.
    return hooked


def _in_memory(model: Any, tokenizer: Any, options: Options) -> Hooked:
    _require_head(unwrapped(model))
    if tokenizer is None:
        raise MechattrError("Give the model's tokenizer too: ma.load(model, tokenizer=tokenizer).")
    if given := [name for name, value in vars(options).items() if value]:
        raise MechattrError(
            f"A model in memory is used as it is, so leave out `{given[0]}`. To move or cast it, "
            "call its own `to`."
        )
    with torch.random.fork_rng(devices=[]):
        return borrow(model, tokenizer)


def load_plain(name: str, options: Options, tokenizer: Any = None) -> tuple[Any, Any]:
    """The model of `transformers`, or of peft, and its tokenizer."""
    if options.device_map is not None and options.device is not None:
        raise MechattrError(_ONE_PLACE)
    place = _device(options.device)
    options = dataclasses.replace(options, dtype=_precision(options.dtype, place))
    with _explained(name), _no_loading_bar(), torch.random.fork_rng(devices=[]):
        if _has_file(name, "adapter_config.json", options):
            weights, tokenizer = _with_adapter(name, options, tokenizer)
        else:
            config = transformers.AutoConfig.from_pretrained(name, **options.source)
            loader = _loader(name, config)
            tokenizer = tokenizer or _tokenizer(name, options)
            weights = _weights(name, loader, options)
        weights.eval()
        if options.ungroup:
            _ungroup(weights, tokenizer)
        return weights if options.device_map else _moved(weights, tokenizer, place), tokenizer


def plain_copy(hooked: Hooked, device_map: Any, trust_remote_code: bool) -> tuple[Any, Any]:
    """A model from `ma.load` once more, with no hooks, and its tokenizer."""
    if (loan := vars(hooked).get("loan")) is not None:
        return Loan(loan.model, loan.tokenizer).twin, loan.tokenizer
    if (name := getattr(hooked.cfg, "source", None)) is None:
        raise MechattrError(
            "This model did not come from ma.load. Give another copy of its Hugging Face model "
            "as `plain`."
        )
    like = next(hooked.embed.parameters())
    place = None if device_map else like.device
    ungroup = getattr(hooked.cfg, "n_key_value_heads", None) == hooked.cfg.n_heads
    options = Options(
        place, device_map, like.dtype, hooked.cfg.revision, trust_remote_code, ungroup
    )
    return load_plain(name, options)


def _precision(dtype: str | torch.dtype | None, place: torch.device) -> str:
    if dtype is None:
        return "auto" if place.type == "cuda" else "float32"
    known = [str(one).removeprefix("torch.") for one in DTYPES]
    if (precision := str(dtype).removeprefix("torch.")) not in known:
        raise unknown("dtype", dtype, known)
    return precision


def _has_file(name: str, file: str, options: Options) -> bool:
    try:
        return bool(transformers.utils.cached_file(name, file, revision=options.revision))
    except OSError:
        return False


def _tokenizer(name: str, options: Options) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options.source)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise MechattrError(f"{name} has no tokenizer. Save one there with `save_pretrained`.")
    return tokenizer


def _weights(
    name: str, loader: Any, options: Options, supplied: Collection[str] = (), **changes: Any
) -> Any:
    """The checkpoint may lack those that are `supplied` afterwards."""
    weights, report = loader.from_pretrained(
        name,
        dtype=options.dtype,
        attn_implementation="eager",
        device_map=options.device_map,
        use_safetensors=True,
        output_loading_info=True,
        **options.source,
        **changes,
    )
    if missing := sorted(set(report["missing_keys"]) - set(supplied)):
        listed = ", ".join(missing[:3])
        raise MechattrError(f"{name} lacks weights that would be left random: {listed}.")
    return weights


def _with_adapter(name: str, options: Options, tokenizer: Any) -> tuple[Any, Any]:
    try:
        import peft
    except ImportError:
        raise MechattrError(
            f"{name} is an adapter, which needs peft. Install it with `pip install peft`."
        ) from None
    if not _has_file(name, _ADAPTER_WEIGHTS, options):
        raise MechattrError(
            f"{name} has no {_ADAPTER_WEIGHTS}, and nothing is unpickled. Save the adapter again "
            "with `save_pretrained`."
        )
    file = transformers.utils.cached_file(name, _ADAPTER_WEIGHTS, revision=options.revision)
    with safe_open(file, "pt") as stored:
        sizes = {
            key.removeprefix("base_model.model."): stored.get_slice(key).get_shape()
            for key in stored.keys()  # noqa: SIM118
        }
    adapter = peft.PeftConfig.from_pretrained(name, revision=options.revision)
    if not (base := adapter.base_model_name_or_path):
        raise MechattrError(
            f"{name} does not name its base model. Set base_model_name_or_path in its "
            "adapter_config.json, or give ma.load the peft model itself."
        )
    of_base = dataclasses.replace(options, revision=adapter.revision)
    with _explained(base):
        if adapter.task_type == "SEQ_CLS":
            loader = transformers.AutoModelForSequenceClassification
            heads = [size[0] for key, size in sizes.items() if _HEAD.fullmatch(key)]
            changes = {"num_labels": heads[0]} if heads else {}
        else:
            config = transformers.AutoConfig.from_pretrained(base, **of_base.source)
            loader, changes = _loader(base, config), {}
        has_own = _has_file(name, "tokenizer_config.json", options)
        tokenizer = tokenizer or _tokenizer(*((name, options) if has_own else (base, of_base)))
        weights = _weights(base, loader, of_base, sizes, **changes)
    _require_head(weights)
    _make_room_for_added_tokens(weights, sizes)
    misfit = f"The adapter {name} does not fit {base}, which its adapter_config.json names"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Found missing adapter keys|fan_in_fan_out")
            adapted = peft.PeftModel.from_pretrained(
                weights, name, revision=options.revision, torch_device="cpu"
            )
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:300]
        raise MechattrError(f"{misfit}. Name its own base model there. ({reason})") from error
    unwrapped(adapted)
    # peft would leave a part that the file lacks random, and skip one that the model lacks.
    needed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    needed = {key.removeprefix("base_model.model.") for key in needed}
    if odd := (needed - sizes.keys()) or (sizes.keys() - needed - weights.state_dict().keys()):
        raise MechattrError(f"{misfit}: only one has {min(odd)}. Name its own base model there.")
    return adapted, tokenizer


def _make_room_for_added_tokens(weights: Any, sizes: Mapping[str, list[int]]) -> None:
    """peft saves the whole embedding if it was resized for training."""
    embedding = weights.get_input_embeddings()
    path = next(name for name, module in weights.named_modules() if module is embedding)
    size = sizes.get(f"{path}.weight") or sizes.get(f"{path}.base_layer.weight")
    if size and size[0] != len(embedding.weight):
        weights.resize_token_embeddings(size[0], mean_resizing=False)


def _ungroup(weights: Any, tokenizer: Any) -> None:
    """Each query head gets its own copy of the keys and values that it reads."""
    config, ids = weights.config.get_text_config(), trial_ids(weights, tokenizer)
    n_kv = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if n_kv == config.num_attention_heads and not getattr(config, "multi_query", False):
        return
    expected, size = plain_logits(weights, ids), config.num_attention_heads // n_kv
    attentions = [one for one in weights.modules() if hasattr(one, "num_key_value_groups")]
    layers: list[Any] = [getattr(one, f"{kind}_proj", None) for one in attentions for kind in "kv"]
    if layers and all(type(layer) is torch.nn.Linear for layer in layers):
        for layer in layers:
            layer.out_features *= size
            for weight in layer.parameters():
                by_head = weight.data.unflatten(0, (n_kv, -1))
                weight.data = by_head.repeat_interleave(size, dim=0).flatten(0, 1)
        for attention in attentions:
            attention.num_key_value_groups = 1
        config.num_key_value_heads = config.num_attention_heads
        with contextlib.suppress(RuntimeError):
            if not differ(plain_logits(weights, ids), expected, weights.dtype):
                return
    raise MechattrError(
        "This model's keys and values have no plain layers of their own to copy. Leave out "
        "`ungroup`."
    )


def _moved(weights: Any, tokenizer: Any, place: torch.device) -> Any:
    """Devices other than CUDA's have been seen to give wrong logits with no error."""
    if place.type in ("cpu", "cuda"):
        return weights.to(place)
    ids = trial_ids(weights, tokenizer)
    expected = plain_logits(weights, ids)
    if differ(plain_logits(weights.to(place), ids.to(place)), expected, weights.dtype):
        raise MechattrError(
            f"On {place} this model gives other logits than on the CPU. Use device='cpu', or "
            "upgrade torch."
        )
    return weights


@functools.lru_cache(maxsize=1)
def load_masked_lm(name: str) -> tuple[Any, Any]:
    """A plain masked language model and its tokenizer, to propose replacement tokens."""
    with _explained(name), _no_loading_bar(), torch.random.fork_rng(devices=[]):
        weights = transformers.AutoModelForMaskedLM.from_pretrained(name, use_safetensors=True)
        return weights.eval(), transformers.AutoTokenizer.from_pretrained(name)


def _commit(name: str, file: str, revision: str | None) -> str | None:
    """The hub commit that was loaded, which names the folder that its files are cached in."""
    config = transformers.utils.cached_file(name, file, revision=revision, local_files_only=True)
    return None if Path(name).is_dir() else Path(config).parent.name


def _device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise MechattrError(f"Cannot use device {device!r}: {reason}. Try 'cpu'.") from None


def _require_head(model: Any) -> None:
    name = type(model).__name__
    _loader("This model", model.config, name)
    if model.get_output_embeddings() is None and not name.endswith("ForSequenceClassification"):
        raise MechattrError(
            f"A {name} gives no logits of tokens or classes. Load it with AutoModelForCausalLM, "
            "AutoModelForSeq2SeqLM or AutoModelForSequenceClassification."
        )


def _loader(name: str, config: Any, architecture: str | None = None) -> Any:
    architecture = architecture or (config.architectures or [config.model_type])[0]
    is_classifier = architecture.endswith("ForSequenceClassification")
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder:
        if config.model_type in seq2seq.FAMILIES and not is_classifier:
            return transformers.AutoModelForSeq2SeqLM
    elif is_classifier:
        if config.model_type in classifier.FAMILIES or not is_encoder:
            return transformers.AutoModelForSequenceClassification
    elif not is_encoder:
        return transformers.AutoModelForCausalLM
    raise MechattrError(
        f"{name} is a {architecture}. Choose a causal language model; a T5, BART or Marian that "
        "writes text; or a sequence classifier on a decoder, BERT, DistilBERT, RoBERTa, DeBERTa-v3 "
        "or ModernBERT."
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
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise MechattrError(
            f"The model {name!r} does not fit in the GPU's memory. Use dtype='bfloat16', "
            "device_map='auto' over several GPUs, or device='cpu'."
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
    if Path(name).is_dir():
        return "The folder must hold config.json, safetensors weights and a tokenizer."
    return "Give a folder, or a hub name such as openai-community/gpt2."
