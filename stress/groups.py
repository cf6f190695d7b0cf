"""The two ways in which workers of one host can be linked."""

import farcall as rpc

LINKS = ("shm", "tcp")


def options_for(link: str) -> rpc.Options:
    return rpc.Options(_transports=["shm", "uv"] if link == "shm" else ["uv"])
