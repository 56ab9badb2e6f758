"""The rows of docs/speed.md. Run it on a machine that is otherwise idle."""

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
    gpt2, smol = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
    run("speed.py", "--models", gpt2, *(["--inseq", options.inseq] if options.inseq else []))
    run("speed.py", "--models", smol, "--one-target")
    run("many.py", "--models", gpt2, "--rows", "100")
    run("gpu.py", "--no-tests", "--model", gpt2, "--long", "200", "--jobs", "pass", "generate")
    run("command.py")


if __name__ == "__main__":
    main()
