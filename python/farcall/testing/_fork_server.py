"""A process that has made the slow imports once, and forks members on request.

It is the parent of every member, and ends them all when its socket closes. The kernel closes that
socket however the test process dies, which is why nothing is ever left behind.
"""

import atexit
import contextlib
import importlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from typing import NoReturn

from farcall.testing import _member_main

_MAX_MESSAGE_BYTES = 64
_FORK = 0  # Any other request is the pid of a member to end.


class ForkServer:
    """The test's handle on one server. Usable from any thread."""

    def __init__(self, preload: tuple[str, ...]) -> None:
        self._lock = threading.Lock()  # Pairs each request with its answer.
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        program = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import _serve; "
        program += f"_serve({theirs.fileno()}, {preload!r})"
        with theirs, tempfile.TemporaryFile("w+") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # It must outlive a signal to the test's process group.
            )
            theirs.close()
            if not self._socket.recv(_MAX_MESSAGE_BYTES):
                self.close()
                output.seek(0)
                raise ImportError(f"cannot preload {preload} for the members:\n{output.read()}")

    def fork(self, channel_fd: int, output_fd: int) -> int:
        """Starts a member, and returns its pid."""
        return self._ask(_FORK, [channel_fd, output_fd])

    def end(self, pid: int) -> int:
        """Kills a member, dead or alive, and its children. Returns its exit code. Call it once."""
        return self._ask(pid, [])

    def is_running(self) -> bool:
        return self._process.poll() is None

    def disown(self) -> None:
        self._socket.close()

    def close(self) -> None:
        self.disown()
        self._process.wait()

    def _ask(self, request: int, fds: list[int]) -> int:
        with self._lock:
            socket.send_fds(self._socket, [b"%d" % request], fds)
            answer = self._socket.recv(_MAX_MESSAGE_BYTES)
        if not answer:
            raise ConnectionError("the process that forks the members has died")
        return int(answer)


_servers: dict[tuple[str, ...], ForkServer] = {}
_servers_lock = threading.Lock()


def fork_server(preload: tuple[str, ...]) -> ForkServer:
    """The server that has imported `preload`, started on first use."""
    with _servers_lock:
        if preload not in _servers or not _servers[preload].is_running():
            _servers[preload] = ForkServer(preload)
        return _servers[preload]


@atexit.register
def _close_servers() -> None:
    while _servers:
        _servers.popitem()[1].close()


def _disown_servers() -> None:
    while _servers:
        _servers.popitem()[1].disown()


os.register_at_fork(after_in_child=_disown_servers)


def _serve(fd: int, preload: tuple[str, ...]) -> NoReturn:
    control = socket.socket(fileno=fd)
    for module in preload:
        importlib.import_module(module)
    members: set[int] = set()
    try:
        control.send(b"ready")
        while True:
            request, fds, _, _ = socket.recv_fds(control, _MAX_MESSAGE_BYTES, 2)
            if not request:
                break
            if int(request) == _FORK:
                answer = _fork_member(control, *fds)
                members.add(answer)
            else:
                members.remove(int(request))
                answer = _end_member(int(request))
            control.send(b"%d" % answer)
    finally:
        for pid in members:
            _end_member(pid)
        os._exit(0)  # Finalising a large preloaded module would only keep the test waiting.


def _fork_member(control: socket.socket, channel_fd: int, output_fd: int) -> int:
    server_pid = os.getpid()
    pid = os.fork()
    if pid == 0:
        control.close()
        _member_main.main(server_pid, channel_fd, output_fd)
    os.setpgid(pid, pid)  # Before the test knows the pid, so before the member can have children.
    os.close(channel_fd)
    os.close(output_fd)
    return pid


def _end_member(pid: int) -> int:
    # A member stays a zombie until here, so its pid cannot have passed to another process.
    os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
