"""What a model takes as text and gives as answers: its tokenizer, its context and its classes."""

from collections.abc import Sequence
from typing import Any

import torch

from mechattr.core.example import Example
from mechattr.core.readouts import Head
from mechattr.support.errors import MechattrError


class Processor:
    """All that making an example needs of a model. It runs no pass."""

    def __init__(self, hooked: Any, original: Any, is_classifier: bool, is_causal: bool) -> None:
        self._hooked, self._original, self.cfg = hooked, original, hooked.cfg
        self.is_classifier, self.is_causal = is_classifier, is_causal
        self.head: Head = _head_of(original.config) if is_classifier else "softmax"
        self.chat_options: dict[str, Any] = {}

    @property
    def tokenizer(self) -> Any:
        return self._hooked.tokenizer

    @property
    def stop_ids(self) -> set[int]:
        listed = getattr(getattr(self._original, "generation_config", None), "eos_token_id", None)
        ids = listed if isinstance(listed, list) else [listed]
        ids = [*ids, getattr(self.tokenizer, "eos_token_id", None)]
        return {id_ for id_ in ids if id_ is not None}

    def class_position(self, ids: Sequence[int]) -> int:
        """What a classifier reads: an encoder's first token, or a decoder's last real one."""
        if not (self.is_classifier and self.is_causal):
            return 0
        return max((at for at, id_ in enumerate(ids) if id_ != self.cfg.padding), default=0)

    def segments(self, ids: Sequence[int]) -> tuple[int, ...]:
        """Which sentence each id is in, if the model is told so and there are two."""
        found = [] if self.is_causal else self._hooked.segments(torch.tensor([ids]))[0].tolist()
        return tuple(found) if any(found) else ()

    def input_length(self, example: Example) -> int:
        """All its tokens, but for a last target that is past the context: nothing reads that."""
        length = len(example.tokens)
        overhangs = length == self.cfg.n_ctx + 1 and length > example.n_prompt
        return length - 1 if overhangs else length

    def check_fits(self, length: int, what: str = "The input") -> None:
        if length > self.cfg.n_ctx:
            raise MechattrError(
                f"{what} has {length} tokens, but the model's context holds "
                f"{self.cfg.n_ctx}. Shorten it, or use a model with a longer context."
            )


def _head_of(config: Any) -> Head:
    if config.problem_type == "multi_label_classification":
        return "sigmoid"
    return "value" if config.problem_type == "regression" or config.num_labels == 1 else "softmax"
