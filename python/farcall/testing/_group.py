"""A group of members, from start to clean-up."""

from __future__ import annotations

import contextlib
import os
import secrets
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from pathlib import Path
from typing import Any, TypeVar

import farcall
from farcall.testing._fork_server import fork_server
from farcall.testing._member import Member, MemberError
from farcall.testing._member_main import adopt_surroundings

T = TypeVar("T")

_SHUTDOWN_SECONDS = 20.0


class Group:
    """Real worker processes on this host, which live as long as the `with` block.

        with Group(2) as group:
            assert group.run(0, lambda: farcall.rpc_sync("worker1", abs, (-3,))) == 3

    Members are named worker0, worker1 and so on, or by `names`. Each has called `init_rpc` with
    `options`, unless `init` is false, which leaves that to the test, with `init_method`. They are
    forked from a process that has imported the modules in `preload`, and is kept for later groups.
    They have the test's `sys.path`, working directory and environment, with `env` added.

    Leaving the block shuts the group down gracefully. It raises if that fails or takes too long,
    or if a member has crashed unnoticed. No process outlives the block, or the test process.
    """

    init_method: str

    def __init__(
        self,
        world_size: int,
        options: farcall.Options | None = None,
        names: Sequence[str] | None = None,
        preload: Sequence[str] = (),
        init: bool = True,
        env: Mapping[str, str] | None = None,
    ) -> None:
        if world_size < 1:
            raise ValueError(f"a group needs at least one member, but world_size is {world_size}")
        if names is not None and len(names) != world_size:
            raise ValueError(f"got {len(names)} names for {world_size} members")
        self._names = list(names or (f"worker{rank}" for rank in range(world_size)))
        self._options = options
        self._preload = tuple(preload)
        self._init = init
        self._env = dict(env or {})
        self._members: list[Member] = []

    def __enter__(self) -> Group:
        with contextlib.ExitStack() as cleanup:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="farcall-")))
            self.init_method = f"file://{folder}/store"
            cleanup.callback(self._close_members)
            self._start_members(folder)
            if self._init:
                self._join()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            if error_type is None:
                self._shut_down()

    def run(self, member: int | str, function: Callable[..., T], *args: Any) -> T:
        """Runs `function` in the main thread of the member with that rank or name.

        Returns its result or raises its exception. Raises `MemberError` if the member dies.
        """
        return self.submit(member, function, *args).result()

    def run_all(self, function: Callable[..., T], *args: Any) -> list[T]:
        """Runs `function` on every member at once. Returns the results by rank."""
        return _gather([member.submit(function, *args) for member in self._running_members()])

    def submit(self, member: int | str, function: Callable[..., T], *args: Any) -> Future[T]:
        """As `run`, without waiting. A member runs its functions one after another."""
        return self._find(member).submit(function, *args)

    def kill(self, member: int | str) -> None:
        """Sends SIGKILL to the member and its children, and returns once it is dead."""
        self._find(member).kill()

    def pid(self, member: int | str) -> int:
        return self._find(member).pid

    def _running_members(self) -> list[Member]:
        if not self._members:
            raise RuntimeError("the group is not running: use it as `with Group(...) as group:`")
        return self._members

    def _find(self, wanted: int | str) -> Member:
        for rank, member in enumerate(self._running_members()):
            if wanted in (rank, member.name):
                return member
        raise LookupError(f"there is no member {wanted!r}: the group has {self._names}")

    def _start_members(self, folder: Path) -> None:
        server = fork_server(self._preload)
        for rank, name in enumerate(self._names):
            self._members.append(Member(name, server, folder / f"{rank}.log", self._explain))
        isolation = {"FARCALL_SECRET": secrets.token_hex(16), "FARCALL_SOCKET_IFNAME": "lo"}
        self.run_all(adopt_surroundings, sys.path, os.getcwd(), os.environ | isolation | self._env)

    def _join(self) -> None:
        shared = (len(self._members), self._options, self.init_method)
        _gather([m.submit(_init_rpc, m.name, r, *shared) for r, m in enumerate(self._members)])

    def _shut_down(self) -> None:
        leaving = {m: m.submit(_shutdown) for m in self._members if m.exit_code is None}
        wait(leaving.values(), _SHUTDOWN_SECONDS)
        for member, future in leaving.items():
            if future.done() and not member.was_ended_on_purpose():
                future.result()
        if late := [member.name for member, future in leaving.items() if not future.done()]:
            raise self._explain(f"{', '.join(late)} did not shut down in {_SHUTDOWN_SECONDS:g} s")

    def _close_members(self) -> None:
        output = self._output()  # Taken first, since members complain of each other's deaths.
        for member in self._members:
            member.close()
        self._members = []
        sys.stderr.write(output)  # For the test runner to show if the test fails.

    def _output(self) -> str:
        outputs = ((member.name, member.output()) for member in self._members)
        return "".join(f"\n--- output of {name} ---\n{text}" for name, text in outputs if text)

    def _explain(self, what: str) -> MemberError:
        return MemberError(what + self._output())


def _gather(futures: list[Future[T]]) -> list[T]:
    # One member's failure often leaves the others waiting for it, so do not wait for them.
    done, _ = wait(futures, return_when=FIRST_EXCEPTION)
    return [future.result() for future in futures if future in done]


def _init_rpc(
    name: str, rank: int, world_size: int, options: farcall.Options | None, init_method: str
) -> None:
    options = options or farcall.Options()
    options.init_method = init_method
    farcall.init_rpc(name, rank=rank, world_size=world_size, rpc_backend_options=options)


def _shutdown() -> None:
    try:
        farcall.get_worker_info()
    except RuntimeError:
        return  # It never joined, or the test has shut it down.
    farcall.shutdown()
