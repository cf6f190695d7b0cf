"""Lists, shows, merges and clears the profiles in which jobs keep their shapes."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from farcall import RpcError, _core
from farcall._commands.table import print_table, printable


def _mark_of(function: dict[str, Any]) -> str:
    if function["static"]:
        return " (dynamic=False)"
    return " (dynamic=True)" if function.get("dynamic") else ""


class Profile:
    def __init__(self, path: Path) -> None:
        text, self._shapes = _core.read_profile(bytes(path))
        self.path = path
        self.document: dict[str, Any] = json.loads(text)
        self.functions: dict[str, dict[str, Any]] = self.document["functions"]
        self.rank: int | None = self.document.get("rank")
        self.name: str = self.document["shared" if self.rank is None else "job"]

    def shapes(self, key: str) -> dict[str, str]:
        return dict(self._shapes[key])

    def dynamic_inputs(self, key: str) -> list[str]:
        return [name for name, shape in self.shapes(key).items() if "?" in shape]

    def suggestions(self) -> list[str]:
        return [
            f"{function['name']} became dynamic in {', '.join(inputs)}. Mark it"
            " @farcall.script(dynamic=True), and it starts so without a profile."
            for key, function in self.functions.items()
            if not _mark_of(function) and (inputs := self.dynamic_inputs(key))
        ]

    def summary(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "rank": self.rank,
            "functions": len(self.functions),
            "dynamic": sum(bool(self.dynamic_inputs(key)) for key in self.functions),
            "path": str(self.path),
        }


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.set_defaults(run=_list, names=[], rank=None)
    actions = parser.add_subparsers(metavar="ACTION")
    for name, run in {"list": _list, "show": _show, "merge": _merge, "clear": _clear}.items():
        action = actions.add_parser(name, help=run.__doc__, description=run.__doc__)
        action.set_defaults(run=run)
        action.add_argument(
            "names",
            nargs="+" if run is _merge else "*",
            metavar="NAME",
            help="a job id or a shared profile's name, or else a file",
        )
        action.add_argument("--rank", type=int, help="of a job's profiles, take only this one")
        if run is _merge:
            target = action.add_mutually_exclusive_group(required=True)
            target.add_argument("--into-shared", metavar="NAME")
            target.add_argument("--into-job", metavar="ID")
            action.add_argument("--into-rank", type=int, default=0, help="default: 0")
        elif run is _clear:
            action.add_argument("--all", action="store_true", help="every readable profile")
        else:
            action.add_argument("--json", action="store_true", default=argparse.SUPPRESS)


def _stored() -> Iterator[Profile]:
    for path in sorted(Path(os.fsdecode(_core.profile_folder())).glob("*.json")):
        try:
            yield Profile(path)
        except RpcError as error:
            print(f"farcall: warning: {error}", file=sys.stderr)


def _chosen(arguments: argparse.Namespace) -> list[Profile]:
    """All that are stored, if none is named."""
    stored = [each for each in _stored() if arguments.rank in (None, each.rank)]
    chosen = [] if arguments.names else stored
    for name in arguments.names:
        named = [
            each
            for each in stored
            if bytes(each.path) == _core.profile_path(os.fsencode(name), each.rank)
        ]
        if not named and not os.path.isfile(name):
            raise RpcError(f"there is no profile or file {name!r}. See `farcall profile list`.")
        chosen += named or [Profile(Path(name))]
    return chosen


def _list(arguments: argparse.Namespace) -> None:
    """Lists profiles, with how many functions each has. It is the default."""
    summaries = [profile.summary() for profile in _chosen(arguments)]
    if arguments.json:
        print(json.dumps(summaries, indent=2))
    elif summaries:
        rows = (["shared" if cell is None else cell for cell in s.values()] for s in summaries)
        print_table(list(summaries[0]), rows)
    else:
        print(f"There are no profiles in {os.fsdecode(_core.profile_folder())}.")


def _show(arguments: argparse.Namespace) -> None:
    """Shows each function's inputs, with ? for what is dynamic."""
    profiles = _chosen(arguments)
    if arguments.json:
        documents = [each.document | {"suggestions": each.suggestions()} for each in profiles]
        print(json.dumps(documents, indent=2))
        return
    for profile in profiles:
        place = "shared" if profile.rank is None else f"rank {profile.rank}"
        print(f"{printable(profile.name)}, {place}:")
        rows = (
            (function["name"] + _mark_of(function), *entry)
            for key, function in profile.functions.items()
            for entry in profile.shapes(key).items()
        )
        print_table(("function", "input", "sizes or value"), rows)
        print(*map(printable, profile.suggestions()), "", sep="\n")


def _merge(arguments: argparse.Namespace) -> None:
    """Merges profiles into another, which loses nothing and is made if need be."""
    is_shared = arguments.into_shared is not None
    name = os.fsencode(arguments.into_shared if is_shared else arguments.into_job)
    rank = None if is_shared else arguments.into_rank
    profiles = _chosen(arguments)
    _core.merge_profiles([bytes(profile.path) for profile in profiles], name, rank)
    print(f"Merged {len(profiles)} into {os.fsdecode(_core.profile_path(name, rank))}")


def _clear(arguments: argparse.Namespace) -> None:
    """Deletes profiles."""
    if bool(arguments.names) == arguments.all:
        raise RpcError("name the profiles to clear, or give --all")
    for path in dict.fromkeys(profile.path for profile in _chosen(arguments)):
        path.unlink()
        print(f"Deleted {path}")
