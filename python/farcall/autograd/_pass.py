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
from farcall.autograd._graph import Graph
from farcall.autograd._nodes import Origin, running_pass

_SECONDS_BETWEEN_CHECKS = 1.0

# The context's id, the rank of the caller of backward(), and its serial number for the pass.
Key = tuple[int, int, int]

_serial_numbers = itertools.count()
_running: set["Pass"] = set()


class Pass:
    """This worker's part. Once the walk is over, it is usable from any thread."""

    def __init__(self, context: _contexts.Context, key: Key, retain_graph: bool) -> None:
        self.graph = Graph()
        self.finished: _core.Future[None] = _core.Future()
        self._context, self._key, self._retain_graph = context, key, retain_graph
        self._gradients: dict[int, _core.Future[torch.Tensor | None]] = {}  # By send number.
        self._accumulating = contextlib.ExitStack()
        self._lock = threading.Lock()  # Guards what follows.
        self._awaited: set[int] = set()
        self._is_started = False
        self._unfinished = 1  # The local run, and each gradient whose call is unanswered.
        self._error: BaseException | None = None
        context.passes[key] = self

    def expect(self, send_numbers: Iterable[int]) -> list[Origin]:
        """Walks on from those sends. Returns the further sends that this leads to."""
        origins = []
        for number in send_numbers:
            self._gradients[number] = _core.Future()
            self._awaited.add(number)
            origins += self.graph.add_send(self._context.sends[number])
        return origins

    def deliver(self, send_number: int, gradient: torch.Tensor | None) -> None:
        with self._lock:
            if send_number not in self._awaited:
                return  # The pass has failed.
            self._awaited.remove(send_number)
        self._gradients[send_number].set_result(gradient)

    def run_once(self) -> bool:
        """False, at once, for all callers but the first."""
        with self._lock:
            if self._is_started:
                return False
            self._is_started = True
        token = running_pass.set(self)
        _running.add(self)
        try:
            with self._accumulating:
                self.graph.run(self._retain_graph)
        except Exception as error:
            self.fail(_as_runtime_error(error))
        finally:
            _running.remove(self)
            running_pass.reset(token)
            self.graph = Graph()
        self._finish_one()
        return True

    def fail(self, error: BaseException) -> None:
        with self._lock:
            if self._error is not None or self._unfinished == 0:
                return
            self._error = error
            awaited, self._awaited = self._awaited, set()
        self._context.passes.pop(self._key, None)
        for number in awaited:
            self._gradients[number].set_result(None)
        self.finished.set_result(None)

    def raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error

    def await_gradient(self, send_number: int) -> torch.Tensor | None:
        arrival = self._gradients[send_number]
        while not arrival.done():
            try:
                _waiting.wait_any([arrival], _SECONDS_BETWEEN_CHECKS)
            except RpcTimeout:  # Nobody would tell this worker if the caller had died.
                _core.rpc_sync(self._key[1], _check_is_running, (self._key,))
        self.raise_if_failed()
        del self._gradients[send_number]
        return arrival.value()

    def return_gradient(self, origin: Origin, gradient: torch.Tensor | None) -> None:
        _, sender, number = origin
        self.raise_if_failed()
        if sender == self._context.rank:
            self.deliver(number, gradient)
            return
        reply = _core.rpc_async(sender, _on_gradient, (self._key, number, gradient))
        with self._lock:
            self._unfinished += 1
        reply.add_done_callback(self._on_reply)

    def begin_accumulating(self) -> None:
        self.raise_if_failed()
        gradients = self._context.gradients
        self._accumulating.enter_context(gradients.in_grad(self.graph.written_leaves()))

    def _on_reply(self, reply: _core.Future[None]) -> None:
        try:
            reply.value()
        except Exception as error:
            self.fail(error)
        self._finish_one()

    def _finish_one(self) -> None:
        with self._lock:
            self._unfinished -= 1
            if self._unfinished > 0 or self._error is not None:
                return
        self._context.passes.pop(self._key, None)
        self.finished.set_result(None)


def coordinate(context: _contexts.Context, roots: list[torch.Tensor], retain_graph: bool) -> None:
    key = context.id, context.rank, next(_serial_numbers)
    own = Pass(context, key, retain_graph)
    others: set[int] = set()
    try:
        origins = [origin for root in roots for origin in own.graph.add_root(root)]
        while origins:
            by_sender = _group_by_sender(context, origins)
            own_sends = by_sender.pop(context.rank, [])
            others.update(by_sender)
            walks = [
                _core.rpc_async(sender, _on_walk, (key, retain_graph, numbers))
                for sender, numbers in by_sender.items()
            ]
            origins = own.expect(own_sends)
            origins += itertools.chain.from_iterable(_waiting.wait_all(walks))
        own.run_once()
        own.finished.wait()
        own.raise_if_failed()
    except BaseException as error:
        own.fail(error)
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


def _as_runtime_error(error: Exception) -> Exception:
    """Programs written for torch catch a RuntimeError, whatever a node has raised."""
    if isinstance(error, RuntimeError):
        return error
    wrapped = RpcError(f"backward() failed with {type(error).__qualname__}: {error}")
    wrapped.__cause__ = error
    return wrapped


def _find(key: Key) -> Pass:
    if found := _contexts.find(key[0]).passes.get(key):
        return found
    raise Cancelled("backward() has failed on another worker")


def _on_walk(key: Key, retain_graph: bool, send_numbers: list[int]) -> list[Origin]:
    context = _contexts.find(key[0])
    return (context.passes.get(key) or Pass(context, key, retain_graph)).expect(send_numbers)


def _on_gradient(key: Key, number: int, gradient: torch.Tensor | None) -> _core.Future[None] | None:
    part = _find(key)
    part.deliver(number, gradient)
    return part.finished.then(lambda _: part.raise_if_failed()) if part.run_once() else None


def _check_is_running(key: Key) -> None:
    _find(key)


def _on_abort(key: Key) -> None:
    with contextlib.suppress(RpcError):
        _find(key).fail(Cancelled("backward() has failed on another worker"))
