"""`python -m farcall.compat ARGS` becomes `python ARGS`, with torch's RPC redirected.

Python itself runs the program, so that its `__main__`, `sys.argv`, `sys.path`, tracebacks and exit
are exactly what they would have been.
"""

import os
import sys

from farcall.compat import _children

_NAME = "farcall.compat"
_USAGE = f"""usage: python -m {_NAME} (SCRIPT | -m MODULE) [ARGUMENT...]

Runs a program that was written for torch.distributed.rpc on farcall."""


def _interpreter_options() -> list[str]:
    """Those that came before `-m`, such as the `-u` that torchrun gives."""
    *options, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    joined = options.pop() if last == _NAME else last.removesuffix(_NAME)  # As in -m or -um.
    return options if joined == "-m" else [*options, joined.removesuffix("m")]


def _main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    if not arguments:
        print(_USAGE, file=sys.stderr)
        sys.exit(2)
    if obstacle := _children.obstacle():
        sys.exit(f"{_NAME} cannot redirect the program, because {obstacle}")
    _children.pass_on()
    os.execv(sys.executable, [sys.executable, *_interpreter_options(), *arguments])


if __name__ == "__main__":
    _main()
