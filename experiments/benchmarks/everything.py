"""Every table of ratios in docs/speed.md. Run it on a machine that is otherwise idle."""

import argparse
import subprocess
import sys
from pathlib import Path


def run(script: str, *arguments: str) -> None:
    subprocess.run([sys.executable, Path(__file__).with_name(script), *arguments], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inseq", metavar="PYTHON", help="an interpreter that has Inseq")
    options = parser.parse_args()
    run("speed.py", *(["--inseq", options.inseq] if options.inseq else []))
    run("many.py", "--models", "openai-community/gpt2", "--rows", "50")
    run("command.py")
    run("long_context.py")


if __name__ == "__main__":
    main()
