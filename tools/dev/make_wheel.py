"""Makes a wheel that holds the system libraries that it needs, and their licence notices."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run_module(*arguments: str | Path) -> None:
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # auditwheel runs patchelf.
    subprocess.run([sys.executable, "-m", *arguments], check=True, env=os.environ | {"PATH": path})


def only_entry(folder: Path) -> Path:
    (entry,) = folder.iterdir()
    return entry


def packages_of(bundled: Path) -> set[str]:
    """The Debian packages that have this library, whose name auditwheel has given a hash."""
    name = re.sub(r"-[0-9a-f]{8}(?=\.)", "", bundled.name, count=1)
    found = subprocess.run(["dpkg-query", "--search", f"*/{name}"], capture_output=True, text=True)
    if found.returncode != 0:
        sys.exit(f"{name} is not from a Debian package, so its licence notice is unknown.")
    return {line.partition(":")[0] for line in found.stdout.splitlines()}


def add_notices(unpacked: Path) -> None:
    packages = sorted(set().union(*map(packages_of, (unpacked / "farcall.libs").iterdir())))
    (folder,) = unpacked.glob("*.dist-info/licenses/third_party")
    settings = [f"-DFOLDER={folder}", f"-DPACKAGES={';'.join(packages)}"]
    subprocess.run(["cmake", *settings, "-P", ROOT / "third_party/notices.cmake"], check=True)
    if not all((folder / f"{package}.txt").exists() for package in packages):
        sys.exit("No wheel was made, since it would lack those notices. Reinstall their packages.")


def make_wheel(python: str, destination: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        built, repaired, unpacked = (Path(scratch, step) for step in ("built", "repaired", "files"))
        run_module("pip", "--python", python, "wheel", "--no-deps", "--wheel-dir", built, ROOT)
        # Uncompressed, since it is packed again.
        run_module("auditwheel", "repair", "-z0", "--wheel-dir", repaired, only_entry(built))
        run_module("wheel", "unpack", "--dest", unpacked, only_entry(repaired))
        add_notices(only_entry(unpacked))
        destination.mkdir(parents=True, exist_ok=True)
        run_module("wheel", "pack", "--dest-dir", destination, only_entry(unpacked))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="./dev wheel", description=__doc__)
    parser.add_argument("python", nargs="?", default=sys.executable, help="the Python it is for")
    parser.add_argument("--into", type=Path, default=ROOT / "dist", help="default: dist/")
    options = parser.parse_args()
    program = shutil.which(options.python) or parser.error(f"there is no program {options.python}")
    try:
        make_wheel(program, options.into)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)  # The tool has said why.
