"""One view's share of a page: its caption, its content, and how to draw that as a picture."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jinja2

from mechattr.viz import colours
from mechattr.viz.caption import Caption
from mechattr.viz.sheet import Sheet


@dataclass(frozen=True)
class Section:
    caption: Caption
    template: str = ""
    content: Mapping[str, Any] = field(default_factory=dict)
    """What the template is filled with. It is escaped there."""
    draw: Callable[[Sheet], None] | None = None
    figures: tuple[Any, ...] = ()
    """plotly's, above the content."""
    folded: str = ""
    """If it starts out closed, the line that stands for it. Pictures leave it out."""
    said_above: Mapping[str, str] = field(default_factory=dict)
    """Its other facts, for when it is saved alone."""


def without_repeats(sections: Sequence[Section]) -> Iterator[Section]:
    """A fact is said again only where it changes, and a warning only once."""
    known: dict[str, str] = {}
    warned: set[str] = set()
    for section in sections:
        caption = section.caption
        new = {name: text for name, text in caption.facts.items() if known.get(name) != text}
        warnings = [one for one in dict.fromkeys(caption.warnings) if one not in warned]
        if not section.folded:
            known |= new
            warned |= set(warnings)
        above = {name: text for name, text in caption.facts.items() if name not in new}
        brief = replace(caption, facts=new, warnings=warnings)
        yield replace(section, caption=brief, said_above=above)


def render(template: str, **content: Any) -> str:
    return _templates().get_template(template).render(content)


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mechattr.viz"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals["colours"] = colours
    return templates
