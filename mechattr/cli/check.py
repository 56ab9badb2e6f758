"""`mechattr check`: whether a model does here what it does in plain `transformers`."""

import argparse
from collections.abc import Sequence

import mechattr as ma
from mechattr.cli import arguments
from mechattr.support.errors import MechattrError

SUMMARY = "compare a model with plain transformers, and list what works on it"


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("mechattr check", description=SUMMARY)
    parser.add_argument("name", nargs="?", metavar="MODEL", help="a hub name or a folder")
    arguments.add_model(parser)
    options = parser.parse_args(argv)
    found = ma.check(options.name or options.model, **arguments.loading_options(options))
    print(found)
    if not found.passed:
        raise MechattrError("This model differs from plain transformers where it is marked WRONG.")
