"""The test's handle on one member."""

import pickle
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from farcall.testing._fork_server import ForkServer
from farcall.testing._member_main import Outcome

T = TypeVar("T")

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


class MemberError(RuntimeError):
    """A member died, would not stop, or raised. The text has every member's output.

    An exception that can be pickled is raised as itself, with this as its cause.
    """


class Member:
    """Usable from any thread. Functions run one at a time, in the order submitted."""

    def __init__(
        self, name: str, server: ForkServer, log: Path, explain: Callable[[str], MemberError]
    ) -> None:
        self.name = name
        self._server = server
        self._log = log
        self._explain = explain
        self._lock = threading.Lock()  # Guards exit_code.
        self.exit_code: int | None = None  # Set once the test has caused or met its death.
        self._channel, theirs = Pipe()
        with theirs, log.open("ab") as output:
            self.pid = server.fork(theirs.fileno(), output.fileno())
        self._messenger = ThreadPoolExecutor(1, f"farcall-{name}")

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        return self._messenger.submit(self._exchange, cloudpickle.dumps((function, args)))

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def kill(self) -> int:
        with self._lock:
            if self.exit_code is None:
                self.exit_code = self._server.end(self.pid)
            return self.exit_code

    def was_ended_on_purpose(self) -> bool:
        return self.exit_code is not None and -self.exit_code not in _CRASHES

    def close(self) -> None:
        self.kill()
        self._messenger.shutdown()
        self._channel.close()

    def _exchange(self, request: bytes) -> Any:
        try:
            self._channel.send_bytes(request)
            outcome: Outcome = self._channel.recv()
        except (EOFError, OSError):
            raise self._explain(f"{self.name} {_describe_death(self.kill())}") from None
        if outcome.traceback is None and outcome.pickled is not None:
            return pickle.loads(outcome.pickled)
        explanation = self._explain(f"{self.name} raised:\n{outcome.traceback}")
        if outcome.pickled is None:
            raise explanation
        raise pickle.loads(outcome.pickled) from explanation


def _describe_death(exit_code: int) -> str:
    if exit_code < 0:
        return f"died of signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with status {exit_code}"
