"""Chat messages to text, keeping track of which words are the user's."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import jinja2

from mechattr.core.example import Span
from mechattr.support.errors import MechattrError

Chat = Sequence[Mapping[str, str]]
_MARK = "\ue000"  # A private-use character, which no template changes.


def is_chat(prompt: object) -> TypeGuard[Chat]:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def render_chat(tokenizer: Any, messages: Sequence[Any]) -> tuple[str, list[Span]]:
    """The templated text, and where in it the user's own words are."""
    if not tokenizer.chat_template:
        raise MechattrError("This model has no chat template. Pass the prompt as plain text.")
    for message in messages:
        fields = message if isinstance(message, Mapping) else {}
        if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
            raise MechattrError(f"A message needs a 'role' and a 'content', as text: {message!r}.")
    prefilled = messages[-1]["role"] == "assistant"

    def render(chat: Sequence[Any]) -> str:
        try:
            return tokenizer.apply_chat_template(
                list(chat),
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
            )
        except jinja2.TemplateError as error:
            raise MechattrError(f"The chat template refused these messages: {error}") from error

    text, typed = render(messages), []
    for index, message in enumerate(messages):
        if message["role"] == "user":
            # Searching for the words themselves could find them in the template.
            mark = _MARK * (text.count(_MARK) + 1)
            marked = render(
                [*messages[:index], {**message, "content": mark}, *messages[index + 1 :]]
            )
            head, _, tail = marked.partition(mark)
            typed.append((len(head), len(text) - len(tail)))
    return text, typed
