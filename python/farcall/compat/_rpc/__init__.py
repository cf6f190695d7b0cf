"""Stands in for torch.distributed.rpc. Each module here stands in for torch's of the same name."""

from torch.distributed.rpc import constants  # Only numbers, so torch's own serves.

from farcall import _core
from farcall.compat import _autograd
from farcall.compat._agent import (
    RpcAgent,
    _get_current_rpc_agent,
    _is_current_rpc_agent_set,
    _rref_context_get_debug_info,
)
from farcall.compat._joining import init_rpc
from farcall.compat._rpc import api, backend_registry, functions, internal, options, rref_proxy
from farcall.compat._rpc.api import (
    PyRRef,
    RRef,
    WorkerInfo,
    get_rpc_timeout,
    get_worker_info,
    remote,
    rpc_async,
    rpc_sync,
    shutdown,
)
from farcall.compat._rpc.backend_registry import BackendType
from farcall.compat._rpc.options import RpcBackendOptions, TensorPipeRpcBackendOptions

__all__ = [
    "BackendType",
    "PyRRef",
    "RRef",
    "RpcAgent",
    "RpcBackendOptions",
    "TensorPipeAgent",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "_get_current_rpc_agent",
    "_is_current_rpc_agent_set",
    "api",
    "backend_registry",
    "constants",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "internal",
    "is_available",
    "options",
    "remote",
    "rpc_async",
    "rpc_sync",
    "rref_proxy",
    "shutdown",
]

TensorPipeAgent = RpcAgent


def is_available() -> bool:
    return True


def _set_rpc_timeout(rpcTimeoutSeconds: float) -> None:
    _core.set_rpc_timeout(rpcTimeoutSeconds)


def _get_debug_info() -> dict[str, object]:
    agent_info = _get_current_rpc_agent().get_debug_info()
    return {**_rref_context_get_debug_info(), **agent_info, **_autograd._get_debug_info()}
