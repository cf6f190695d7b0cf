"""A user's new virtual environment."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.python.launching import ROOT, master_on_loopback, run

PROGRAMS = Path(__file__).with_name("programs")


def build(*command):
    """Runs a step that may take long. pytest shows its output if it fails."""
    subprocess.run(command, check=True)


class Environment:
    def __init__(self, scratch, python=sys.executable):
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        build(python, "-m", "venv", self.folder)
        self.python = self.folder / "bin/python"
        (self.packages,) = self.folder.glob("lib/*/site-packages")

    def pip(self, *arguments):
        build(self.python, "-m", "pip", *arguments)

    def install(self, *requirements):
        takes_pins = self.packages.parent.name != "python3.10"
        pins = ["--constraint", ROOT / "tools/dev/pins.txt"] if takes_pins else []
        self.pip("install", "--no-compile", *pins, *requirements)
        return self

    def run(self, *arguments, under=()):
        """Runs its Python, away from the checkout, and returns what that printed."""
        command = [*under, "env", "-C", self.folder, self.python, *arguments]
        return run(command, master_on_loopback())
