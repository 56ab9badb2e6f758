"""Tiny random models of every supported family, built from their configs with no download."""

import copy
import functools
import json
import tempfile
import warnings
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

import mechattr as ma
from mechattr.adapters.converting import HAS_HOOKED_TRANSFORMER, hook_up

DECODERS = ("gpt2", "pythia", "llama", "mistral", "qwen2", "qwen3", "gemma2")
CLASSIFIERS = ("distilbert", "bert", "roberta")
MORE_CLASSIFIERS = ("deberta", "modernbert")
SEQ2SEQ = ("t5", "bart", "marian")
FAMILIES = DECODERS + CLASSIFIERS
MORE_DECODERS = tuple(
    "opt gpt_neo gptj bloom falcon phi phi3 olmo2 gemma3 granite cohere mixtral qwen3_moe".split()
)
"""They pass the check and the contract, in tests/adapters, but do not run every test."""
CORPUS = [
    "The sky is blue and the grass is green . The capital is Paris now , Paris",
    "a dull film , a good movie , good food ! one two three four five six cat dog B A",
    "Pick A or B: Name a fruit. user assistant Yes Hi hot cold up down in news rises Snow is Note",
]
CHAT = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
LAYERS, HEADS, WIDTH, CONTEXT = 3, 4, 32, 64
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def tokenizer(kind):
    """Byte-level BPE (with BOS for "bytes+bos"), SentencePiece-style BPE, or WordPiece."""
    if kind == "marian":
        return _marian_tokenizer()
    if kind == "wordpiece":
        letters = "abcdefghijklmnopqrstuvwxyz0123456789"
        words = sorted(
            {*" ".join(CORPUS).lower().replace(":", "").split(), *letters, *".,!?:<>&'-"}
        )
        marks = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        vocab = [*marks, *words, *(f"##{letter}" for letter in letters)]
        return transformers.BertTokenizer(vocab={token: id_ for id_, token in enumerate(vocab)})
    core = Tokenizer(models.BPE())
    marks = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|turn|>", "<|end|>"]
    if kind in ("sentencepiece", "t5"):
        core.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        core.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
        core.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)]
        )
        alphabet = ["\n", *map(chr, range(33, 127))]
    else:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=marks, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(CORPUS, trainer)
    if kind == "roberta":
        core.post_processor = processors.RobertaProcessing(
            ("</s>", 2), ("<s>", 0), add_prefix_space=False
        )
    elif kind == "t5":
        core.post_processor = processors.TemplateProcessing(
            single="$A </s>", special_tokens=[("</s>", 2)]
        )
    elif kind != "bytes":
        core.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 0)]
        )
    roles = dict(zip(("bos", "pad", "eos", "unk", "mask"), marks, strict=False))
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=None if kind in ("roberta", "t5") else CHAT,
        **{f"{role}_token": token for role, token in roles.items()},
    )
    # TransformerLens reloads a tokenizer from where it came.
    fast.save_pretrained(Path(_FOLDER.name, kind))
    return transformers.AutoTokenizer.from_pretrained(Path(_FOLDER.name, kind))


def _marian_tokenizer():
    """It gives no offsets, and splits the source and the answer differently."""
    folder, vocab = Path(_FOLDER.name), ["</s>", "<unk>", "<pad>"]
    for side, size in (("source", 110), ("target", 100)):
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_prefix=folder / side,
            model_type="bpe",
            vocab_size=size,
            minloglevel=2,
        )
        vocab += [
            line.split("\t")[0] for line in (folder / f"{side}.vocab").read_text().splitlines()
        ]
    numbered = {piece: id_ for id_, piece in enumerate(dict.fromkeys(vocab))}
    (folder / "vocab.json").write_text(json.dumps(numbered))
    files = (str(folder / name) for name in ("source.model", "target.model", "vocab.json"))
    with warnings.catch_warnings(action="ignore"):  # It recommends sacremoses.
        return transformers.MarianTokenizer(*files)


def tokenizer_of(family):
    kinds = {"gpt2": "bytes", "pythia": "bytes", "qwen2": "bytes", "qwen3": "bytes"}
    kinds |= {"mistral": "sentencepiece", "roberta": "roberta"}
    kinds |= {"t5": "t5", "bart": "roberta", "marian": "marian"}
    return tokenizer(kinds.get(family, "wordpiece" if "bert" in family else "bytes+bos"))


def config(family, **changes):
    words = tokenizer_of(family)
    common = {
        "vocab_size": len(words),
        "hidden_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": words.bos_token_id,
        "eos_token_id": words.eos_token_id,
        "pad_token_id": words.pad_token_id,
    }
    mlp = {"intermediate_size": 48}
    grouped = {"num_key_value_heads": 2, **mlp}
    labels = {"id2label": {0: "negative", 1: "neutral", 2: "positive"}}
    caps = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}
    stacks = {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "decoder_attention_heads": HEADS}
    stacks |= {"encoder_layers": LAYERS, "decoder_layers": 2, "scale_embedding": True}
    own = {
        "gpt2": {},
        "pythia": {"rotary_pct": 0.5, **mlp},
        "llama": grouped,
        "mistral": {"sliding_window": 5, **grouped},
        "qwen2": grouped,
        "qwen3": {"head_dim": 16, **grouped},
        "gemma2": {
            "head_dim": 8,
            "query_pre_attn_scalar": 12,
            "sliding_window": 5,
            **caps,
            **grouped,
        },
        "bloom": {},
        "mixtral": {"num_local_experts": 4, **grouped},
        "opt": {"ffn_dim": 48, "word_embed_proj_dim": WIDTH},
        "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]], "window_size": 5},
        "gptj": {"rotary_dim": 4},
        "falcon": {},
        "phi": mlp,
        "phi3": {"original_max_position_embeddings": CONTEXT, **grouped},
        "olmo2": grouped,
        "gemma3": {
            "head_dim": 8,
            "query_pre_attn_scalar": 12,
            "sliding_window": 5,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            **grouped,
        },
        "granite": {
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.6,
            "attention_multiplier": 0.2,
            "logits_scaling": 2.0,
            **grouped,
        },
        "cohere": {"logit_scale": 0.5, **grouped},
        "qwen3_moe": {
            "head_dim": 16,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            **grouped,
        },
        "qwen3_5": {
            "head_dim": 8,
            "layer_types": ["linear_attention", "full_attention", "full_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            **grouped,
        },
        "distilbert": {"hidden_dim": 48, **labels},
        "bert": mlp | labels,
        "roberta": mlp | labels,
        "deberta": {
            "relative_attention": True,
            "position_biased_input": False,
            "position_buckets": 8,
            "pos_att_type": ["p2c", "c2p"],
            "share_att_key": True,
            "norm_rel_ebd": "layer_norm",
            "pooler_hidden_size": WIDTH,
            **mlp,
            **labels,
        },
        "modernbert": {
            "cls_token_id": 2,
            "sep_token_id": 3,
            "local_attention": 6,
            "global_attn_every_n_layers": 2,
            **mlp,
            **labels,
        },
        "t5": {
            "d_kv": 12,
            "d_ff": 48,
            "num_decoder_layers": 2,
            "feed_forward_proj": "gated-gelu",
            "relative_attention_num_buckets": 8,
            "decoder_start_token_id": words.pad_token_id,
        },
        "bart": stacks | {"decoder_start_token_id": words.eos_token_id},
        "marian": stacks | {"decoder_start_token_id": words.pad_token_id},
    }[family]
    kinds = {"pythia": "gpt_neox", "gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text"}
    kind = "deberta-v2" if family == "deberta" else kinds.get(family, family)
    if family == "gpt_neo":
        common["num_layers"] = common.pop("num_hidden_layers")
    return transformers.AutoConfig.for_model(kind, **(common | own | changes))


def plain(family, dtype=torch.float32, classifies=False, **changes):
    """A Hugging Face model. Biases and norm weights are random too, so they can hide no bug."""
    classifies = classifies or family in CLASSIFIERS + MORE_CLASSIFIERS
    auto = "AutoModelForSeq2SeqLM" if family in SEQ2SEQ else "AutoModelForCausalLM"
    auto = "AutoModelForSequenceClassification" if classifies else auto
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(transformers, auto).from_config(
            config(family, **changes), attn_implementation="eager"
        )
        for name, weight in model.named_parameters():
            if weight.ndim == 1:
                weight.data += 0.1 * torch.randn_like(weight)
            else:
                weight.data.normal_(std=0.3 if "embed" in name or "wte" in name else 0.2)
    if family == "bart":
        model.generation_config.forced_bos_token_id = model.config.bos_token_id
    model.config.architectures = [type(model).__name__]
    return model.to(dtype).eval()


def wrap(weights, family, **options):
    """A copy as an `ma.Model`, since a bridge takes its model over."""
    with torch.random.fork_rng():
        hooked = hook_up(copy.deepcopy(weights), copy.deepcopy(tokenizer_of(family)))
    if HAS_HOOKED_TRANSFORMER:  # It would be named after a temporary folder.
        hooked.cfg.model_name = family
    return ma.Model(hooked, **options)


@functools.cache
def pair(family, dtype=torch.float32):
    """The plain model and ours, shared by the tests that leave them unchanged."""
    weights = plain(family, dtype)
    return weights, wrap(weights, family)


IS_BRIDGE = not HAS_HOOKED_TRANSFORMER
needs_bridge = pytest.mark.skipif(not IS_BRIDGE, reason="TransformerLens 3.9 refuses this model")


def saved(weights, family, folder):
    weights.save_pretrained(folder)
    tokenizer_of(family).save_pretrained(folder)
    return folder


def model(family, dtype=torch.float32):
    return pair(family, dtype)[1]


def example(model, prompt="The sky is blue and the grass", **options):
    """Three targets in a decoder, and the predicted class in a classifier.

    It reads the logit, as `plain_values` does.
    """
    options.setdefault("readout", "logit")
    is_classifier = hasattr(model.hooked.cfg, "classes")
    return model.example(prompt, None if is_classifier else " is green .", **options)


def plain_values(weights, example, embeddings):
    """Each target's logit, [batch, target], from `transformers` alone."""
    logits = weights(inputs_embeds=embeddings).logits
    if example.is_classification:
        return logits[:, list(example.targets)]
    return logits[:, example.read_positions, list(example.targets)]


def plain_embeddings(weights, example):
    return weights.get_input_embeddings()(example.tokens).detach()


def sensitive_example(model):
    """A class whose probability falls when the text is zeroed, so the soft metrics are defined."""
    text = "The sky is blue and the grass"
    inner = range(1, model.example(text).n_prompt - 1)
    zeroed = model.under(ma.ablate(ma.Site("embed", positions=inner)))
    drop = model.logits(text).softmax(-1) - zeroed.logits(text).softmax(-1)
    return model.example(text, int(drop.argmax()), gold=["blue"])
