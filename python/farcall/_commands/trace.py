"""Merges the files that FARCALL_TRACE has recorded into one timeline, for ui.perfetto.dev."""

import argparse
import json
import os
import sys
from pathlib import Path

from farcall._commands.arguments import positive_seconds
from farcall._trace import clocks, perfetto, records
from farcall._trace.spans import spans_of

_OPENING = '{"displayTimeUnit": "ns", "traceEvents": [\n'


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="folders of .trace files, or such files (default: $FARCALL_TRACE)",
    )
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("farcall-trace.json"), help="default: %(default)s"
    )
    parser.add_argument(
        "--last",
        type=positive_seconds,
        metavar="SECONDS",
        help="keep only what was going on so shortly before the end",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    files = _files(arguments.paths)
    if arguments.output.suffix == ".trace" or arguments.output.resolve() in files:
        sys.exit(f"farcall: {arguments.output} is for a worker's records. Name a .json file.")
    processes, problems = records.read_processes(files)
    for problem in problems:
        print(f"farcall: {problem}", file=sys.stderr)
    clocks.align(processes)
    spans = spans_of(processes)
    if not any(spans.values()):
        sys.exit("farcall: no call or compile is recorded there")
    if arguments.last:
        start = perfetto.end_of(spans) - int(arguments.last * 1e9)
        spans = {
            process: [span for span in each if span.end is None or span.end >= start]
            for process, each in spans.items()
        }
    with arguments.output.open("w", encoding="utf-8") as output:
        for number, event in enumerate(perfetto.events(spans)):
            output.write((",\n" if number else _OPENING) + json.dumps(event, separators=(",", ":")))
        output.write("\n]}\n")
    for process in processes:
        if process.dropped:
            print(
                f"farcall: process {process.pid} dropped {process.dropped:,} records, because its "
                "disk was too slow. Some of its calls are missing, or seem unfinished.",
                file=sys.stderr,
            )
    count = sum(map(len, spans.values()))
    print(
        f"{arguments.output}: {count:,} calls and compiles of {len(processes)} processes. "
        "Open it at https://ui.perfetto.dev",
        file=sys.stderr,
    )
    sys.exit(int(bool(problems)))


def _files(paths: list[Path]) -> list[Path]:
    if not paths and not os.environ.get("FARCALL_TRACE"):
        sys.exit("farcall: name the folder that FARCALL_TRACE was set to when the job ran")
    files: list[Path] = []
    for path in paths or [Path(os.environ["FARCALL_TRACE"])]:
        found = sorted(path.rglob("*.trace")) if path.is_dir() else [path]
        if not found:
            sys.exit(f"farcall: there is no .trace file in {path}")
        files += found
    return list(dict.fromkeys(file.resolve() for file in files))
