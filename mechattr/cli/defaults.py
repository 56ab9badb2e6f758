"""Where the commands' defaults differ from those of the classes, which keep their numbers."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import mechattr as ma

METHOD = "grad-ellm.recommended"
_PAPERS_SETTINGS = re.compile(r"--(grad-ellm\.)?(layers|loosen|gradient-at|kv-map)=")


def method(options: argparse.Namespace, settings: Sequence[str]) -> str:
    """A flag for one of the paper's own settings changes the paper's Grad-ELLM, not our preset."""
    wants_papers = options.class_defaults or any(map(_PAPERS_SETTINGS.match, settings))
    return "grad-ellm" if wants_papers and options.usual_method == METHOD else options.usual_method


def readout(options: argparse.Namespace) -> Any:
    from mechattr.explanations.defaults import READOUT

    if options.readout is not None:
        return options.readout
    return "logit" if options.class_defaults else READOUT


def with_neutral_filler(thing: Any) -> Any:
    """EOS also separates documents, so it is a poor thing to overwrite a sentence with."""
    if isinstance(thing, ma.CAGE):
        return dataclasses.replace(thing, base=with_neutral_filler(thing.base))
    if isinstance(thing, ma.Perturbation | ma.RISE) and thing.baseline is None:
        return dataclasses.replace(thing, baseline="neutral")
    return thing


def for_the_question(metric: Any, options: argparse.Namespace) -> Any:
    from mechattr.core.readouts import reads_tokens
    from mechattr.explanations.defaults import following_the_question

    asks_more = options.foil is not None or not reads_tokens(readout(options))
    return following_the_question(metric) if asks_more and not options.class_defaults else metric
