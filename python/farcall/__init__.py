"""Calls functions in other processes, with tensors as arguments and results."""

from farcall import functions, ops
from farcall._core import Future, RRef, WorkerInfo, get_worker_info, remote, rpc_async, rpc_sync
from farcall._core import traffic as _traffic  # noqa: F401
from farcall._current_call import current_call
from farcall._errors import (
    AuthenticationError,
    Cancelled,
    Overloaded,
    PeerLost,
    RpcError,
    RpcTimeout,
    ScriptError,
)
from farcall._lifecycle import init_rpc, shutdown
from farcall._options import BackendType, Options
from farcall._script import script
from farcall._targets import builtin, load_library

TensorPipeRpcBackendOptions = Options

__all__ = [
    "AuthenticationError",
    "BackendType",
    "Cancelled",
    "Future",
    "Options",
    "Overloaded",
    "PeerLost",
    "RRef",
    "RpcError",
    "RpcTimeout",
    "ScriptError",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "builtin",
    "current_call",
    "functions",
    "get_worker_info",
    "init_rpc",
    "load_library",
    "ops",
    "remote",
    "rpc_async",
    "rpc_sync",
    "script",
    "shutdown",
]
