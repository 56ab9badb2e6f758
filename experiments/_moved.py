"""The scripts in this folder keep earlier commands working. Each starts the real one."""

import subprocess
import sys
from pathlib import Path


def run(script: str) -> None:
    sys.exit(subprocess.call([sys.executable, Path(__file__).parent / script, *sys.argv[1:]]))
