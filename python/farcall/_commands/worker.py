"""Joins a group, and serves it until all its other members have shut down or died."""

import argparse

import farcall


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the name that the others give in compile_workers")
    parser.add_argument("--rank", type=int, default=-1, help="default: $RANK")
    parser.add_argument("--world-size", type=int, default=-1, help="default: $WORLD_SIZE")
    parser.add_argument(
        "--init-method",
        default="env://",
        help="env:// (the default), tcp://HOST:PORT or file://PATH",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=farcall.Options().rpc_timeout,
        help="seconds to wait for the group to gather, or 0 for ever (default: %(default)g)",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    options = farcall.Options(init_method=arguments.init_method, rpc_timeout=arguments.timeout)
    farcall.init_rpc(arguments.name, None, arguments.rank, arguments.world_size, options)
    farcall.shutdown()
