"""`mechattr cite`: answer a question from documents, and say which passages each claim rests on."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import mechattr as ma
from mechattr.cli import arguments, catalog
from mechattr.support import defaults
from mechattr.support.errors import MechattrError

_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
"""GPT-2 holds few documents, and smaller chat models often only repeat the question."""
_KINDS = {".html": "page", ".json": "citations"}


def cite(argv: Sequence[str]) -> None:
    options = _parser().parse_args(argv)
    if not (options.input and options.documents):
        raise MechattrError(
            'Give the question and then its documents: mechattr cite "Who?" --documents a.txt b.txt'
        )
    if options.method:
        catalog.check_name("method", options.method, catalog.METHODS)
    for path in options.documents:
        arguments.check_outputs(options.out, _KINDS, str(path))
    from mechattr.data.documents import read_documents

    documents = read_documents(options.documents, options.encoding, options.column, options.out)
    method = options.method and catalog.find(options.method)
    cited = ma.cite(
        arguments.load_model(options),
        options.input,
        documents,
        options.answer,
        claims=options.claim,
        method=method,
        shortlist=options.shortlist,
        max_tokens=options.max_tokens,
        regenerate=options.regenerate,
    )
    for path in options.out:
        (cited.write_html if path.suffix.lower() == ".html" else cited.save)(path)
    print(cited)
    for path in options.out:
        arguments.say_written(path)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mechattr cite", description=arguments.SUMMARIES["cite"])
    add = parser.add_argument
    add("input", nargs="?", metavar="QUESTION", help="or a whole prompt that holds the documents")
    about = "text files, folders of them, or data files with a document in each row"
    add("--documents", nargs="+", action="extend", type=Path, metavar="PATH", help=about)
    add("--column", metavar="NAME", help="the rows' text (default: a column such as `text`)")
    arguments.add_encoding(parser)
    add("--answer", metavar="TEXT", help="the answer to cite (default: the model's own)")
    about = "a piece of the answer; repeat it for more (default: its clauses)"
    add("--claim", action="append", metavar="TEXT", help=about)
    add("--method", metavar="NAME", help="what shortlists the sentences (default: as ma.cite)")
    about = "sentences to confirm by deleting them (default: %(default)s)"
    add("--shortlist", type=int, default=defaults.SHORTLIST, metavar="N", help=about)
    about = f"to generate (default: {defaults.WHOLE_ANSWER})"
    add("--max-tokens", type=int, metavar="N", help=about)
    add("--regenerate", action="store_true", help="answer again without the cited passages")
    about = "a .html page or a .json result"
    add("--out", action="append", default=[], type=Path, metavar="FILE", help=about)
    arguments.add_model(parser)
    parser.set_defaults(model=_MODEL)
    return parser
