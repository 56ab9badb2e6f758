"""Small models, trained until tokens that were planted in their input decide the answer.

After Bastings et al. (arXiv 2111.07367). Every other token is drawn at random, and decoys are as
rare as the plants but decide nothing.
"""

import dataclasses
import random
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers

import mechattr as ma

LENGTH, LAYERS, WIDTH = 12, 2, 64
_BATCH = 64
_COMMON = [f"w{index}" for index in range(20)]
DECOYS = ["d0", "d1"]
_KEYS, _VALUES = ([f"{kind}{index}" for index in range(6)] for kind in "kv")
_MARKS = ["[PAD]", "[UNK]", "[CLS]", "[MASK]"]
WORDS = [*_MARKS, *_COMMON, *DECOYS, "p0", "p1", "context", *_KEYS, *_VALUES]


class Planted(NamedTuple):
    words: list[str]
    answer: int
    """A class, or in recall a token's id."""
    cause: list[int]


def _scattered(rng: random.Random, plants: list[str]) -> tuple[list[str], list[int]]:
    """A text with the plants in their order, and one decoy."""
    words = rng.choices(_COMMON, k=LENGTH)
    decoy, *places = rng.sample(range(LENGTH), 1 + len(plants))
    words[decoy] = rng.choice(DECOYS)
    for place, plant in zip(sorted(places), plants, strict=True):
        words[place] = plant
    return words, sorted(places)


def one_token(rng: random.Random) -> Planted:
    label = rng.randrange(2)
    words, cause = _scattered(rng, [f"p{label}"])
    return Planted(words, label, cause)


def token_in_context(rng: random.Random) -> Planted:
    """The plant gives the class only beside "context". Alone, it says nothing: see `_training`."""
    label = rng.randrange(2)
    words, cause = _scattered(rng, rng.sample([f"p{label}", "context"], 2))
    return Planted(words, label, cause)


def ordered_pair(rng: random.Random) -> Planted:
    label = rng.randrange(2)
    words, cause = _scattered(rng, [f"p{label}", f"p{1 - label}"])
    return Planted(words, label, cause)


def recall(rng: random.Random) -> Planted:
    """Pairs of a key and a value, then one of the keys again. The answer is its value."""
    keys, values = rng.sample(_KEYS, 4), rng.sample(_VALUES, 4)
    words = [word for pair in zip(keys, values, strict=True) for word in pair]
    asked = rng.randrange(len(keys))
    cause = [2 * asked, 2 * asked + 1, len(words)]
    return Planted([*words, keys[asked]], WORDS.index(values[asked]), cause)


SHORTCUTS: dict[str, Callable[[random.Random], Planted]] = {
    "One token": one_token,
    "In context": token_in_context,
    "Ordered pair": ordered_pair,
    "Recall": recall,
}


def without_plant(row: Planted, rng: random.Random) -> Planted:
    """The control. In recall, the cause's keys and value become ones that the text lacks."""
    words = list(row.words)
    for position in row.cause:
        kind = next((kind for kind in (_KEYS, _VALUES) if words[position] in kind), None)
        words[position] = rng.choice([w for w in kind if w not in row.words] if kind else _COMMON)
    return row._replace(words=words)


def _training(name: str, rng: random.Random) -> Planted:
    if name == "In context" and rng.random() < 0.5:
        words, _ = _scattered(rng, [rng.choice(["p0", "p1", "context"])])
        return Planted(words, rng.randrange(2), [])
    return SHORTCUTS[name](rng)


def _tokenizer() -> Any:
    vocabulary = {word: id_ for id_, word in enumerate(WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="[CLS] $A", special_tokens=[("[CLS]", WORDS.index("[CLS]"))]
    )
    roles = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="[CLS]", eos_token="[PAD]", **roles
    )


def _untrained(name: str) -> Any:
    sizes = {
        "vocab_size": len(WORDS),
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "max_position_embeddings": 2 * LENGTH,
    }
    if name == "Recall":
        config = transformers.LlamaConfig(**sizes, initializer_range=0.1)
        return transformers.LlamaForCausalLM(config)
    quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, **quiet))


def _ids(texts: list[list[str]]) -> torch.Tensor:
    return torch.tensor([[WORDS.index(word) for word in ["[CLS]", *words]] for words in texts])


def _logits(weights: Any, rows: list[Planted]) -> torch.Tensor:
    logits = weights(_ids([row.words for row in rows])).logits
    return logits[:, -1] if logits.ndim == 3 else logits


def _answers(rows: list[Planted]) -> torch.Tensor:
    return torch.tensor([row.answer for row in rows])


def _loss(weights: Any, name: str, rng: random.Random) -> torch.Tensor:
    rows = [_training(name, rng) for _ in range(_BATCH)]
    if name != "Recall":
        return torch.nn.functional.cross_entropy(_logits(weights, rows), _answers(rows))
    # One question a text teaches too slowly, so each text repeats pairs drawn from its own.
    texts = []
    for row in rows:
        pairs = list(zip(row.words[:-1:2], row.words[1::2], strict=True))
        texts.append([word for pair in pairs + rng.choices(pairs, k=4) for word in pair])
    ids, first_value = _ids(texts), 1 + len(rows[0].words)
    logits = weights(ids).logits[:, first_value - 1 :: 2]
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), ids[:, first_value::2])


def trained(name: str, seed: int, steps: int) -> Any:
    rng = random.Random(seed)
    torch.manual_seed(seed)
    weights = _untrained(name)
    optimiser = torch.optim.AdamW(weights.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=steps)
    for _ in range(steps):
        _loss(weights, name, rng).backward()
        torch.nn.utils.clip_grad_norm_(weights.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    return weights.eval()


@torch.no_grad()
def _accuracy(weights: Any, rows: list[Planted]) -> float:
    return float((_logits(weights, rows).argmax(dim=-1) == _answers(rows)).float().mean())


def accuracies(weights: Any, rows: list[Planted], rng: random.Random) -> tuple[float, float]:
    """With the plants, and without."""
    return _accuracy(weights, rows), _accuracy(weights, [without_plant(row, rng) for row in rows])


def loaded(weights: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        weights.save_pretrained(folder)
        _tokenizer().save_pretrained(folder)
        return ma.load(folder, device="cpu")


def has_learned(accuracy: Any, accuracy_without: Any) -> Any:
    """A model counts if it is right with its plant, and no better than a coin without it."""
    return (accuracy >= 0.98) & (accuracy_without <= 0.6)


def measure(
    name: str, seed: int, steps: int, count: int, methods: Mapping[tuple[str, str], Any]
) -> Iterator[dict[str, Any]]:
    """Each method's precision at k and the plant's mean rank, beside the model's two accuracies."""
    weights, rng = trained(name, seed, steps), random.Random(f"test {seed}")
    rows = [SHORTCUTS[name](rng) for _ in range(500)]
    with_plant, without = accuracies(weights, rows, rng)
    about = {"shortcut": name, "seed": seed, "accuracy": with_plant, "accuracy without": without}
    model = loaded(weights)
    for index, row in enumerate(rows[:count]):
        example = example_of(model, row)
        for (method_name, readout), method in methods.items():
            if name != "Recall" and isinstance(method, ma.Occlusion):
                method = dataclasses.replace(method, baseline="mask")  # An encoder's own filler.
            found = _precision(method(model, example.reading(readout)))
            yield about | {"row": index, "method": method_name, "readout": readout, **found}


def example_of(model: Any, row: Planted) -> Any:
    starts = [len(" ".join([*row.words[:position], ""])) for position in row.cause]
    gold = [(at, at + len(row.words[p])) for at, p in zip(starts, row.cause, strict=True)]
    return model.example(" ".join(row.words), row.answer, gold=gold)


def _precision(attribution: Any) -> dict[str, float]:
    """A token that ties with a plant counts as ahead of it."""
    example = attribution.example
    scores = attribution.by_token()[0, example.user_text]
    is_cause = example.is_gold[example.user_text]
    causes_last = is_cause.int().argsort(stable=True)
    order = causes_last[scores[causes_last].argsort(descending=True, stable=True)]
    ranks = 1.0 + is_cause[order].nonzero()[:, 0]
    return {"precision": float((ranks <= len(ranks)).float().mean()), "rank": float(ranks.mean())}
