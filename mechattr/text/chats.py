"""Chat messages to text, keeping track of which words are the user's."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jinja2

from mechattr.core.example import Span
from mechattr.support.errors import MechattrError

TODAY = "2024-07-26"
"""For a template that asks. It is the date that Llama 3's falls back on."""
_OUR_OPTIONS = ("today",)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_Ending = Literal["prompt", "open", "closed"]
_MARK = "\ue000"  # A private-use character, which no template changes.


def render_chat(
    tokenizer: Any, messages: Sequence[Any], options: Mapping[str, Any], is_judged: bool
) -> tuple[str, list[Span]]:
    """The templated text, and where in it the user's own words are.

    A chat that `is_judged`, as by a reward model, is complete, and the assistant's words count too.
    """
    if not tokenizer.chat_template:
        raise MechattrError("This model has no chat template. Pass the prompt as plain text.")
    for message in messages:
        fields = message if isinstance(message, Mapping) else {}
        if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
            raise MechattrError(f"A message needs a 'role' and a 'content', as text: {message!r}.")
    ending: _Ending = "open" if messages[-1]["role"] == "assistant" else "prompt"
    render = functools.partial(
        _rendered, tokenizer, options=options, ending="closed" if is_judged else ending
    )
    text, typed = render(messages), []
    for index, message in enumerate(messages):
        if message["role"] == "user" or (is_judged and message["role"] == "assistant"):
            # Searching for the words themselves could find them in the template.
            mark = _MARK * (text.count(_MARK) + 1)
            marked = render(
                [*messages[:index], {**message, "content": mark}, *messages[index + 1 :]]
            )
            head, _, tail = marked.partition(mark)
            typed.append((len(head), len(text) - len(tail)))
    return text, typed


def template_options(tokenizer: Any, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The user's options, checked, with a date if the template would otherwise read the clock."""
    options = dict(given or {})
    template = str(getattr(tokenizer, "chat_template", None) or "")
    for name in options:
        if name not in _OUR_OPTIONS and not re.search(rf"\b{re.escape(str(name))}\b", template):
            raise MechattrError(
                f"This model's chat template has no option {name!r}. Check its spelling in "
                "tokenizer.chat_template."
            )
    if "strftime_now" in template:
        options.setdefault("today", TODAY)
    try:
        datetime.date.fromisoformat(options.get("today", TODAY))
        return json.loads(json.dumps(options, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise MechattrError(
            f"Chat options must be JSON data, and `today` a date such as {TODAY!r}: {error}."
        ) from None


def markers_in(tokenizer: Any, text: str, options: Mapping[str, Any]) -> list[Span]:
    """Where a text that was templated by hand has the template's own words, such as its roles."""
    if not tokenizer.chat_template:
        return []
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    if not any(token in text for token in added):
        return []
    pieces = set()
    at_a_token = f"(?={'|'.join(map(re.escape, added))})"
    for roles in (["user"], ["system", "user"], ["user", "assistant", "user"]):
        with contextlib.suppress(MechattrError):  # Some templates have no system turn.
            chat = [{"role": role, "content": _MARK} for role in roles]
            for gap in _rendered(tokenizer, chat, options, "prompt").split(_MARK):
                pieces |= set(re.split(at_a_token, gap))
    marked = (piece for piece in pieces if any(token in piece for token in added))
    return [found.span() for piece in marked for found in re.finditer(re.escape(piece), text)]


def _rendered(
    tokenizer: Any, chat: Sequence[Any], options: Mapping[str, Any], ending: _Ending
) -> str:
    today = datetime.date.fromisoformat(options.get("today", TODAY))
    try:
        # A template cannot be handed a function, so the date is written into it.
        dated = _CLOCK.sub(
            lambda call: repr(today.strftime(call[2])), tokenizer.get_chat_template()
        )
        return tokenizer.apply_chat_template(
            list(chat),
            chat_template=dated,
            tokenize=False,
            add_generation_prompt=ending == "prompt",
            continue_final_message=ending == "open",
            **options,
        )
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise MechattrError(f"The chat template refused these messages: {error}") from error
