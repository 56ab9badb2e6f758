"""From a Hugging Face model to a hooked one that is checked to be the same."""

import contextlib
import copy
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformer_lens
import transformers
from jaxtyping import Int
from torch import Tensor, nn

from mechattr.adapters import classifier, seq2seq
from mechattr.adapters.adapter import Adapter, Hooked, Undo
from mechattr.adapters.borrowing import Loan, is_adapted, keep_live, unwrapped
from mechattr.adapters.bridge import BridgeAdapter
from mechattr.adapters.classifier import ClassifierAdapter, ScoringDecoderAdapter, classes_of
from mechattr.adapters.hooked import HookedAdapter
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import mismatch, widen

HAS_HOOKED_TRANSFORMER = "HookedTransformer" in transformer_lens.__all__
_UPGRADE = "Upgrade TransformerLens to 4.x."
_LENGTH = 12
_ANSWER = 3
"""So many of a trial's ids go to an encoder-decoder's decoder."""
OUR_BLOCKS: dict[str, Any] = classifier.FAMILIES | seq2seq.FAMILIES
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def borrow(model: Any, tokenizer: Any) -> Any:
    """The hooked form of a model of `transformers` or peft, which stays as it is."""
    loan = Loan(unwrapped(model), tokenizer)
    if HAS_HOOKED_TRANSFORMER and loan.model.config.model_type not in OUR_BLOCKS:
        raise MechattrError(
            "TransformerLens 3.9 would copy this model's weights, and miss any change to them. "
            f"{_UPGRADE} Or save the model, and load its folder."
        )
    with Undo() as undo, undo:
        undo.evaluate(model.modules())
        hooked = hook_up(loan.twin, copy.deepcopy(tokenizer), lender=model)
    hooked.loan = loan
    return hooked


def hook_up(weights: Any, tokenizer: Any, lender: Any = None) -> Any:
    """The hooked form of a Hugging Face model, which it may take over.

    It must give the logits of that model, or of the `lender` whose tensors that one holds.
    """
    _require_plain_weights(weights)
    name, rows = type(weights).__name__, _n_embeddings(weights)
    if tokenizer.vocab_size > rows:
        raise MechattrError(
            f"The tokenizer has {tokenizer.vocab_size} tokens, but this {name} has embeddings for "
            f"{rows}. Use the model's own tokenizer."
        )
    ids = trial_ids(weights, tokenizer)
    try:
        expected = plain_logits(weights.eval() if lender is None else lender, ids)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise MechattrError(
            f"In transformers itself, this {name} does not run on text in {weights.dtype} on "
            f"{weights.device} ({error}). Try another `dtype` or `device`."
        ) from error
    is_encoder, is_classifier = weights.config.model_type in OUR_BLOCKS, expected.ndim == 2
    if is_encoder:
        hooked = OUR_BLOCKS[weights.config.model_type](weights, tokenizer)
    elif is_classifier:
        hooked = _scoring_decoder(weights, tokenizer)
    else:
        hooked = _decoder(_text_tower(weights), tokenizer)
    with _blamed_on_transformer_lens(name), torch.no_grad():
        if lender is not None and not is_encoder:
            keep_live(hooked)
        if weights.config.is_encoder_decoder:
            found = widen(hooked(ids, ids.shape[1] - _ANSWER))[:, -expected.shape[1] :]
        else:
            found = widen(hooked.eval()(ids))
    is_last_read = is_classifier and not is_encoder
    if differ(found[:, -1] if is_last_read else found, expected, weights.dtype):
        remedy = "Remove any hooks and patches of its code, or choose another model."
        remedy = _UPGRADE if HAS_HOOKED_TRANSFORMER else remedy
        raise MechattrError(f"TransformerLens changes the logits of this {name}. {remedy}")
    if not is_encoder and differ(found[0, :-1], found[1, :-1], weights.dtype):
        raise MechattrError(
            f"This {name} lets a token see later ones, so it is no causal decoder. Choose one."
        )
    return hooked


def _require_plain_weights(model: Any) -> None:
    weights = list(model.parameters())
    if any(weight.is_meta for weight in weights):
        raise MechattrError(
            "Part of this model is offloaded, where hooks and gradients cannot reach it. Use more "
            "GPUs, or dtype='bfloat16'."
        )
    is_packed = any(".quantized" in type(module).__module__ for module in model.modules())
    is_packed |= any(type(w) is not nn.Parameter or w.dtype not in DTYPES for w in weights)
    if is_packed or getattr(model, "is_quantized", False):
        raise MechattrError(
            f"This {type(model).__name__} has quantised or sharded weights, through which "
            "gradients and batches would not be exact. Load it whole in bfloat16, or call its "
            "`dequantize()`."
        )


def plain_logits(model: Any, ids: Int[Tensor, "row pos"]) -> Tensor:
    """Of `trial_ids`, a row at a time."""

    def inputs(row: Tensor) -> dict[str, Tensor]:
        if not unwrapped(model).config.is_encoder_decoder:
            return {"input_ids": row[None]}
        answer = torch.cat([row.new_tensor(seq2seq.start_of(unwrapped(model))), row[-_ANSWER:]])
        return {"input_ids": row[None, :-_ANSWER], "decoder_input_ids": answer[None]}

    with torch.no_grad():
        return widen(torch.cat([model(**inputs(row)).logits for row in ids]))


def _text_tower(weights: Any) -> Any:
    """Given a whole multimodal model, TransformerLens would install torchvision."""
    text = weights.config.get_text_config()
    if text is weights.config:
        return weights
    tower = _language_model(weights, text, weights.get_decoder(), weights.get_output_embeddings())
    tower.generation_config = weights.generation_config
    return tower


def _scoring_decoder(weights: Any, tokenizer: Any) -> Any:
    """A language model whose unembedding is the classifier's head."""
    config, head = weights.config, getattr(weights, "score", None)
    if HAS_HOOKED_TRANSFORMER or not (isinstance(head, nn.Linear) or is_adapted(head)):
        raise MechattrError(
            f"A {type(weights).__name__} needs TransformerLens 4, and a decoder with one linear "
            "head. Upgrade it, or choose another classifier."
        )
    text = copy.copy(config.get_text_config())
    text.num_labels, text.problem_type = config.num_labels, config.problem_type
    # Only the language model's logits are capped or scaled.
    for name, plain in {
        "final_logit_softcapping": None,
        "logit_scale": 1,
        "logits_scaling": 1,
    }.items():
        if hasattr(text, name):
            setattr(text, name, plain and float(plain))
    padding, base = text.pad_token_id, weights.base_model
    hooked = _decoder(
        _language_model(weights, text, getattr(base, "language_model", base), head), tokenizer
    )
    hooked.cfg.classes, hooked.cfg.padding = classes_of(config), padding
    return hooked


def _language_model(weights: Any, config: Any, decoder: Any, head: Any) -> Any:
    try:
        with torch.device("meta"):
            made = transformers.AutoModelForCausalLM.from_config(copy.copy(config))
        setattr(made, made.base_model_prefix, decoder)
        made.set_output_embeddings(head)
    except (ValueError, AttributeError) as error:
        raise MechattrError(
            f"No causal decoder can be taken out of this {type(weights).__name__}. Choose another."
        ) from error
    made.config.architectures, made.name_or_path = [type(made).__name__], weights.name_or_path
    return made


def trial_ids(weights: Any, tokenizer: Any) -> Int[Tensor, "2 pos"]:
    """Two rows of ordinary tokens that differ in their last alone."""
    config, rows = weights.config.get_text_config(), _n_embeddings(weights)
    length = max(2, min(_LENGTH, (getattr(config, "max_position_embeddings", None) or 99) - 2))
    special = {*tokenizer.all_special_ids, getattr(config, "pad_token_id", None)}
    spread = ((5 + 7919 * step) % min(rows, tokenizer.vocab_size) for step in range(8 * _LENGTH))
    *shared, one, other = [id_ for id_ in spread if id_ not in special][: length + 1]
    return torch.tensor([[*shared, one], [*shared, other]]).to(
        weights.get_input_embeddings().weight.device
    )


def _n_embeddings(weights: Any) -> int:
    return len(weights.get_input_embeddings().weight)


def differ(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    return bool(mismatch(found, expected, dtype, share=1e-3, roundings=8))


@contextlib.contextmanager
def _blamed_on_transformer_lens(name: str) -> Iterator[None]:
    try:
        yield
    except (MechattrError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # An unknown architecture may fail in any way.
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        remedy = _UPGRADE if HAS_HOOKED_TRANSFORMER else "Choose another, or upgrade it."
        raise MechattrError(f"TransformerLens cannot run a {name} ({reason}). {remedy}") from error


def _decoder(weights: Any, tokenizer: Any) -> Any:
    marked, bare = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (True, False))
    prefix = marked[: marked.index(bare[0])]
    # TransformerLens would load it again, by its name alone and so from another revision.
    settings, tokenizer.init_kwargs = (
        tokenizer.init_kwargs,
        {"name_or_path": ""} | tokenizer.init_kwargs | {"add_bos_token": True},
    )
    try:
        with _blamed_on_transformer_lens(type(weights).__name__):
            hooked = (_hooked_transformer if HAS_HOOKED_TRANSFORMER else _bridge)(
                weights, tokenizer
            )
    finally:
        tokenizer.init_kwargs = settings
    hooked.cfg.default_prepend_bos = prefix[:1] == [tokenizer.bos_token_id]
    hooked.cfg.markers = () if prefix == [tokenizer.bos_token_id] else tuple(prefix)
    return hooked


def _bridge(weights: Any, tokenizer: Any) -> Any:
    from transformer_lens.model_bridge import TransformerBridge

    weights.config.architectures = weights.config.architectures or [type(weights).__name__]
    name = weights.name_or_path or "model"
    bridge = TransformerBridge.boot_transformers(name, hf_model=weights, tokenizer=tokenizer)
    rope = getattr(weights.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        trained = rope.get("original_max_position_embeddings") or bridge.cfg.n_ctx
        bridge.cfg.n_ctx = max(bridge.cfg.n_ctx, int(trained * rope["factor"]))
    return bridge


def _hooked_transformer(weights: Any, tokenizer: Any) -> Any:
    """TransformerLens 3.9 takes only names on its own list, so convert by architecture instead."""
    from transformer_lens import loading_from_pretrained as loading

    config = weights.config
    # A few tokens would not show that it drops these.
    if scaling := {"dynamic", "linear", "longrope", "yarn"} & set(
        repr(getattr(config, "rope_parameters", "")).split("'")
    ):
        raise MechattrError(
            f"TransformerLens 3.9 has no {scaling.pop()} rotary scaling. {_UPGRADE}"
        )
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
        changes |= _windows(config) | (_gemma2(config) if config.model_type == "gemma2" else {})
        cfg = type(cfg).from_dict(cfg.to_dict() | changes)
        hooked = transformer_lens.HookedTransformer(cfg, tokenizer)
        state = loading.get_pretrained_state_dict(folder, cfg, weights, dtype=weights.dtype)
    hooked.load_state_dict(state, strict=False)
    hooked.generation_config = weights.generation_config
    return hooked


def _windows(config: Any) -> dict[str, Any]:
    if not (size := getattr(config, "sliding_window", None)):
        return {}
    kinds = getattr(config, "layer_types", None) or ["sliding"] * config.num_hidden_layers
    types = ["local" if "sliding" in kind else "global" for kind in kinds]
    return {"use_local_attn": True, "window_size": size, "attn_types": types}


def _gemma2(config: Any) -> dict[str, Any]:
    return {
        "original_architecture": "Gemma2ForCausalLM",
        "act_fn": config.hidden_activation,
        "attn_scale": config.query_pre_attn_scalar**0.5,
        "attn_scores_soft_cap": config.attn_logit_softcapping,
        "output_logits_soft_cap": config.final_logit_softcapping,
        "use_normalization_before_and_after": True,
        "final_rms": True,
    }


def adapt(hooked: Hooked) -> Adapter:
    kinds = {cls.__name__ for cls in type(hooked).__mro__}  # Each generation lacks one of them.
    if "HookedClassifier" in kinds:
        return ClassifierAdapter(hooked)
    if "HookedSeq2Seq" in kinds:
        return seq2seq.Seq2SeqAdapter(hooked)
    if "TransformerBridge" in kinds:
        return (ScoringDecoderAdapter if hasattr(hooked.cfg, "classes") else BridgeAdapter)(hooked)
    if "HookedTransformer" in kinds:
        return HookedAdapter(hooked)
    raise MechattrError(
        f"ma.Model wraps a HookedTransformer or a TransformerBridge, not a "
        f"{type(hooked).__name__}. For a model of transformers, a name or a folder use ma.load."
    )
