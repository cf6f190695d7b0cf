"""The `farcall` command."""

import argparse
import sys

import farcall


def main() -> None:
    parser = argparse.ArgumentParser(prog="farcall")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_worker(commands.add_parser("worker", help=_worker.__doc__, description=_worker.__doc__))
    arguments = parser.parse_args()
    try:
        arguments.run(arguments)
    except farcall.RpcError as error:
        sys.exit(f"farcall: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _add_worker(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the name that the others give in compile_workers")
    parser.add_argument("--rank", type=int, default=-1, help="default: $RANK")
    parser.add_argument("--world-size", type=int, help="default: $WORLD_SIZE")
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
    parser.set_defaults(run=_worker)


def _worker(arguments: argparse.Namespace) -> None:
    """Joins a group, and serves it until all its other members have shut down or died."""
    options = farcall.Options(init_method=arguments.init_method, rpc_timeout=arguments.timeout)
    farcall.init_rpc(arguments.name, None, arguments.rank, arguments.world_size, options)
    farcall.shutdown()


if __name__ == "__main__":
    main()
