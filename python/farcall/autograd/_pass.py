"""One backward pass over several workers.

First the caller of backward() has each worker walk its graph, to learn which sends the roots depend
on. Then each worker runs its part once, and waits for those sends' gradients, the latest send
first. A gradient depends only on later sends, so the latest of all can always go on.

The first gradient to reach a worker starts it. That call is answered when the worker and all that
it has started are done, which brings the end of the pass, or its first error, back to the caller.
"""

import contextlib
import itertools
import threading
from collections import defaultdict
from collections.abc import Iterable

import torch

from farcall import _core, _waiting
from farcall._errors import Cancelled, InvalidArgument, RpcError, RpcTimeout
from farcall.autograd import _contexts
from farcall.autograd._gradients import InGrad
from farcall.autograd._graph import Graph
from farcall.autograd._nodes import Origin, running_pass

_SECONDS_BETWEEN_CHECKS = 1.0
_FAILED_ELSEWHERE = "backward() has failed on another worker"

# The context's id, the serial of the caller of backward(), and its number for the pass.
Key = tuple[int, int, int]

_pass_numbers = itertools.count()
_running: set["Pass"] = set()


class Pass:
    """This worker's part. Any thread may deliver() and stop(), once the walk is over."""

    def __init__(self, context: _contexts.Context, key: Key, retain_graph: bool) -> None:
        self.graph = Graph()
        self._context, self._key, self._retain_graph = context, key, retain_graph
        self._arrivals: dict[int, _core.Future[torch.Tensor | None]] = {}  # By send number.
        self._replies: list[_core.Future[None]] = []  # To the gradients that were returned.
        self._leaves: list[torch.Tensor] = []
        self._accumulating = contextlib.ExitStack()
        self._lock = threading.Lock()  # Guards what follows.
        self._awaited: set[int] = set()
        self._is_claimed = False
        self._why_stopped: str | None = None
        context.passes[key] = self

    def expect(self, send_numbers: Iterable[int]) -> list[Origin]:
        """Walks on from those sends. Returns the further sends that this leads to."""
        origins = []
        for number in send_numbers:
            self._arrivals[number] = _core.Future()
            self._awaited.add(number)
            origins += self.graph.add_send(self._context.sends[number])
        return origins

    def deliver(self, send_number: int, gradient: torch.Tensor | None) -> None:
        with self._lock:
            if send_number not in self._awaited:
                return  # The pass has stopped.
            self._awaited.remove(send_number)
        self._arrivals[send_number].set_result(gradient)

    def run_once(self) -> None:
        """Returns when all that it has started is done, and at once to any caller but the first."""
        with self._lock:
            if self._is_claimed:
                return
            self._is_claimed = True
        token = running_pass.set(self)
        _running.add(self)
        try:
            self._run_graph()
            while len(self._replies) > 1:  # One may depend on another that has failed.
                _core.wait_any(self._replies, 0)
                self._read_replies()
            for reply in self._replies:
                reply.wait()
        except BaseException:
            _contexts.disregard(self._replies)
            raise
        finally:
            _running.remove(self)
            running_pass.reset(token)
            self._context.passes.pop(self._key, None)

    def stop(self, why: str) -> None:
        self._context.passes.pop(self._key, None)
        with self._lock:
            self._why_stopped = why
            awaited, self._awaited = self._awaited, set()
        for number in awaited:
            self._arrivals[number].set_result(None)

    def await_gradient(self, send_number: int) -> torch.Tensor | None:
        arrival = self._arrivals[send_number]
        while not arrival.done():
            try:
                _core.wait_any([arrival, *self._replies], _SECONDS_BETWEEN_CHECKS)
            except RpcTimeout:  # Nobody would tell this worker if the caller had died.
                caller = _core.member_with_serial(self._key[1])
                _core.rpc_sync(caller, _check_is_running, (self._key,))
            self._read_replies()
        self._raise_if_stopped()
        return self._arrivals.pop(send_number).value()

    def return_gradient(self, origin: Origin, gradient: torch.Tensor | None) -> None:
        _, sender, number = origin
        self._raise_if_stopped()
        if sender == self._context.worker:
            self.deliver(number, gradient)
        else:
            args = self._key, number, gradient
            self._replies.append(
                _core.rpc_async(_core.member_with_serial(sender), _on_gradient, args)
            )

    def begin_accumulating(self) -> None:
        self._raise_if_stopped()
        self._leaves = self.graph.written_leaves()
        self._accumulating.enter_context(InGrad(self._context.gradients, self._leaves))

    def _run_graph(self) -> None:
        try:
            with self._accumulating:
                self.graph.run(self._retain_graph)
                self._context.gradients.collect(self._leaves)
        except RuntimeError:
            raise
        except Exception as error:  # Programs for torch catch a RuntimeError, whatever was raised.
            raise RpcError(f"backward() failed with {type(error).__qualname__}: {error}") from error

    def _read_replies(self) -> None:
        """Raises the error of any that has come, and keeps those that have not."""
        unanswered = []
        for reply in self._replies:
            if reply.done():
                reply.value()
            else:
                unanswered.append(reply)
        self._replies = unanswered

    def _raise_if_stopped(self) -> None:
        if self._why_stopped is not None:
            raise Cancelled(self._why_stopped)


def coordinate(context: _contexts.Context, roots: list[torch.Tensor], retain_graph: bool) -> None:
    key = context.id, context.worker, next(_pass_numbers)
    own = Pass(context, key, retain_graph)
    others: set[int] = set()
    try:
        origins = [origin for root in roots for origin in own.graph.add_root(root)]
        while origins:
            by_sender = _group_by_sender(context, origins)
            own_sends = by_sender.pop(context.worker, [])
            others.update(by_sender)
            walks = [
                _core.rpc_async(
                    _core.member_with_serial(sender), _on_walk, (key, retain_graph, numbers)
                )
                for sender, numbers in by_sender.items()
            ]
            origins = own.expect(own_sends)
            origins += itertools.chain.from_iterable(_waiting.wait_all(walks))
        own.run_once()
    except BaseException:
        own.stop(_FAILED_ELSEWHERE)
        _contexts.notify(others, _on_abort, key)
        raise


def running_count() -> int:
    return len(_running)


def _group_by_sender(context: _contexts.Context, origins: list[Origin]) -> dict[int, list[int]]:
    by_sender = defaultdict(list)
    for context_id, sender, number in origins:
        if context_id != context.id:
            raise InvalidArgument(
                f"the roots depend on a tensor that was received in autograd context {context_id}, "
                f"but this is context {context.id}. Fetch it again in this one, or detach() it."
            )
        by_sender[sender].append(number)
    return by_sender


def _find(key: Key) -> Pass:
    if found := _contexts.find(key[0]).passes.get(key):
        return found
    raise Cancelled(_FAILED_ELSEWHERE)


def _on_walk(key: Key, retain_graph: bool, send_numbers: list[int]) -> list[Origin]:
    context = _contexts.find(key[0])
    return (context.passes.get(key) or Pass(context, key, retain_graph)).expect(send_numbers)


def _on_gradient(key: Key, send_number: int, gradient: torch.Tensor | None) -> None:
    # A part that has failed says why in its answer to the call that started it.
    if part := _contexts.find(key[0]).passes.get(key):
        part.deliver(send_number, gradient)
        part.run_once()


def _check_is_running(key: Key) -> None:
    _find(key)


def _on_abort(key: Key) -> None:
    with contextlib.suppress(RpcError):
        _find(key).stop(_FAILED_ELSEWHERE)
