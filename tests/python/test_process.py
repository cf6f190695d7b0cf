"""Whole programs: signals, forks, exits and main scripts."""

import pytest

from launching import master_on_loopback
from support import BUILTINS, output_of, run_program

WAITS = {
    "rpc_sync": "rpc.rpc_sync('solo', time.sleep, (600,), timeout=0)",
    "future": "rpc.Future().wait()",
    "to_here": "rpc.remote('solo', time.sleep, (600,), timeout=0).to_here(0)",
    "shutdown": "rpc.rpc_async('solo', time.sleep, (600,), timeout=0); rpc.shutdown()",
    "init_rpc": "rpc.shutdown(); rpc.init_rpc('a', rank=0, world_size=2)",
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_interrupts_any_wait(tmp_path, wait):
    program = f"""
        import os, signal, threading, time
        import farcall as rpc
        signal.signal(signal.SIGINT, signal.default_int_handler)
        join()
        try:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            {WAITS[wait]}
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert output_of(tmp_path, program, env=master_on_loopback()) == "interrupted"


BUSY_HANDLERS = {
    "sleeping": "time.sleep(0.001)",
    "computing": "sum(range(1000))",
    "calling": "rpc.rpc_sync('solo', abs, (1,))",
    "awaiting": "rpc.rpc_sync('solo', __import__('asyncio').sleep, (0,))",
    "in torch": "rpc.rpc_sync('solo', __import__('torch').ones, (9,)).exp()",
}


@pytest.mark.parametrize("work", BUSY_HANDLERS)
def test_a_process_that_ends_without_shutdown_keeps_its_exit_code(tmp_path, work):
    program = f"""
        import sys, threading, time
        import farcall as rpc

        def forever():
            while True:
                {BUSY_HANDLERS[work]}
                started.set()

        started = threading.Event()
        join()
        threading.Thread(target=forever, daemon=True).start()
        futures = [rpc.rpc_async("solo", forever, timeout=0) for _ in range(4)]
        kept = rpc.remote("solo", threading.Lock)
        started.wait()
        sys.exit(7)
    """
    finished = run_program(tmp_path, program)
    assert (finished.returncode, finished.stderr) == (7, "")


SPAWNED_PAIR = """
    import multiprocessing, os, sys
    import farcall as rpc

    def main(rank):
        global NAME
        NAME = f"w{rank}"
        options = rpc.Options(_transports=[sys.argv[1]])
        rpc.init_rpc(NAME, rank=rank, world_size=2, rpc_backend_options=options)
        if rank == 0:
            check()
        rpc.shutdown()

    if __name__ == "__main__":
        peer = multiprocessing.get_context("spawn").Process(target=main, args=(1,), daemon=True)
        peer.start()
        main(0)
        peer.join()
        sys.exit(peer.exitcode)
"""


def test_what_the_main_script_defines_travels_by_name(tmp_path, link):
    program = """
    class Greeting:
        def __init__(self):
            self.text = NAME

    def greet(_=None):
        return Greeting()

    def check():
        replies = [rpc.rpc_sync("w1", greet, args) for args in ((), (Greeting(),))]
        print([(type(reply) is Greeting, reply.text) for reply in replies])
    """
    output = output_of(tmp_path, program + SPAWNED_PAIR, link, env=master_on_loopback())
    assert output == "[(True, 'w1'), (True, 'w1')]"


def test_a_forked_child_is_refused_exits_cleanly_and_leaves_its_parents_links_alone(tmp_path, link):
    program = """
    import time

    def check():
        kept = rpc.remote("w1", abs, (-1,))
        pending = rpc.rpc_async("w1", time.sleep, (0.3,))
        if os.fork() == 0:
            multiprocessing.process._children.clear()
            for use in (lambda: rpc.rpc_sync("w1", abs, (1,)), kept.to_here):
                try:
                    use()
                except rpc.RpcError as error:
                    print("fork" in str(error), end=" ")
            sys.exit(5)
        code = os.waitstatus_to_exitcode(os.wait()[1])
        print(code, pending.wait(), kept.to_here(), rpc.rpc_sync("w1", abs, (-2,)))
    """
    output = output_of(tmp_path, program + SPAWNED_PAIR, link, env=master_on_loopback())
    assert output == "True True 5 None 1 2"


def test_numpy_needs_no_torch(tmp_path):
    program = f"""
        import sys
        sys.modules["torch"] = None
        import farcall as rpc

        @rpc.script
        def double(x):
            return x + x

        rpc.load_library("{BUILTINS}")
        join()
        numbers = rpc.rpc_sync("solo", rpc.builtin("arange"), (3,))
        print(repr(rpc.rpc_sync("solo", double, (numbers,))), repr(double(numbers)))
        rpc.shutdown()
    """
    assert output_of(tmp_path, program) == "array([0, 2, 4]) array([0, 2, 4])"


def test_a_child_can_multiply_though_forked_during_another_threads_first_product(tmp_path):
    source = """
        import os, signal, threading, numpy, farcall as rpc

        @rpc.script
        def square(x):
            return x @ x

        x = numpy.ones((300, 300))
        first = threading.Thread(target=square, args=(x,))
        first.start()
        while first.is_alive() and b"/libopenblas" not in open("/proc/self/maps", "rb").read():
            pass
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(int(square(x)[0, 0] != 300))
        print(os.waitpid(child, 0)[1])
    """
    assert output_of(tmp_path, source) == "0"
