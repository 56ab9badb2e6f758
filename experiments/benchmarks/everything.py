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
    parser.add_argument("--flashtrace", metavar="PYTHON", help="one that has FlashTrace")
    options = parser.parse_args()
    gpt2, smol = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows = ["saliency", "input_x_gradient", "integrated_gradients", "default_graph"]
    peer = ["--flashtrace", options.flashtrace] if options.flashtrace else []
    run("speed.py", "--models", smol, "--one-target", "--repeats", "7", *peer, "--rows", *rows)
    quick = ["many_gradients", "heads", "eap_ig", "short_passes", "generating"]
    run("many.py", "--models", gpt2, "--repeats", "5", "--jobs", *quick)
    run("many.py", "--models", gpt2, "--repeats", "1", "--jobs", "a_run", "--rows", "1000")
    run("command.py", "--models", gpt2, "--repeats", "7")
    peer = ["--inseq", options.inseq] if options.inseq else []
    quick = "grad_ellm attention saliency input_x_gradient cage patchscopes proxyspex".split()
    run("speed.py", "--models", gpt2, *peer, "--rows", *quick)
    slow = "integrated_gradients occlusion pi_soft value_zeroing".split()
    run("speed.py", "--models", gpt2, *peer, "--repeats", "1", "--rows", *slow)


if __name__ == "__main__":
    main()
