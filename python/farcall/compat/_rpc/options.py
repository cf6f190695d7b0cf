"""Stands in for torch.distributed.rpc.options."""

from farcall import Options

__all__ = ["TensorPipeRpcBackendOptions"]

RpcBackendOptions = TensorPipeRpcBackendOptions = Options
