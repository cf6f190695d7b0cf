"""Whatever a build lacks, it says so once, with the command that installs it."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from environment import Environment
from hiding import headers_of, hiding
from tests.python.launching import ROOT


@pytest.fixture
def configure(tmp_path):
    def attempt(*settings, under=()):
        command = [*under, "cmake", "-S", ROOT, "-B", tmp_path / "build", *settings]
        return subprocess.run(command, capture_output=True, text=True)

    return attempt


def commands_in(refusal):
    assert refusal.returncode != 0 and refusal.stderr.count("CMake Error") == 1, refusal.stderr
    return [line.strip() for line in refusal.stderr.splitlines() if line.startswith("    ")]


def test_libraries_pythons_headers_and_nanobind_are_named_together(configure, scratch):
    python = Environment(scratch).python
    hidden = {*headers_of(["libfmt-dev", "libnop-dev"]), Path(sysconfig.get_path("include"))}
    refusal = configure(
        "-DFARCALL_PYTHON=ON", f"-DPython_EXECUTABLE={python}", under=hiding(hidden)
    )
    apt, pip = commands_in(refusal)
    assert apt == f"sudo apt-get install libfmt-dev libnop-dev python3.{sys.version_info[1]}-dev"
    assert pip.startswith(f'{python} -m pip install "nanobind>=')


def test_a_missing_compiler_is_named_and_found_once_it_is_there(configure):
    (apt,) = commands_in(configure(under=["env", "CXX=no-such-compiler"]))
    assert apt.startswith("sudo apt-get install g++")
    assert configure().returncode == 0


def test_an_old_compiler_is_named_and_the_advice_works(configure, tmp_path):
    old = tmp_path / "old-g++"
    old.write_text('#!/bin/sh\nexec g++ -U__GNUC__ -D__GNUC__=11 "$@"\n')
    old.chmod(0o755)
    refusal = configure(under=["env", f"CXX={old}"])
    apt, export, remove = commands_in(refusal)
    assert (apt, export) == ("sudo apt-get install g++-12", "export CXX=g++-12")
    subprocess.run(remove, shell=True, check=True)
    assert configure().returncode == 0
