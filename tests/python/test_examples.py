import json
import re
import sys

from launching import PROGRAMS, master_on_loopback, run, run_together, torchrun


def test_the_quickstart_prints_its_three_results():
    output = run([sys.executable, "examples/quickstart.py"], master_on_loopback())
    assert output.splitlines() == [
        "Hello, client, from server!",
        "x + x = [0. 2. 4.]",
        "server holds [1. 1.]",
    ]


def test_the_cpp_example_greets_and_adds():
    outputs = run_together(
        ["env", "RANK=0", PROGRAMS / "farcall-hello", "server"],
        ["env", "RANK=1", PROGRAMS / "farcall-hello", "client"],
        env=master_on_loopback() | {"WORLD_SIZE": "2"},
    )
    assert outputs == ["", "Hello, client!\nx + x = 2 4 6\n"]


def test_the_parameter_server_learns_the_digits():
    output = torchrun(3, "examples/parameter_server.py")
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", output)[1]) >= 90


def test_the_demo_makes_each_kind_of_call_and_its_script_rises_a_stage():
    output = run([sys.executable, "tools/demo/demo.py", PROGRAMS / "farcall-demo-worker"])
    for line in ("Python function", "C++ builtin", "operator", "to_here", "stage 0", "stage 1"):
        assert re.search(rf"{re.escape(line)}.* [\d,.]+ µs", output), output


def test_the_benchmark_judges_farcall_beside_torch_and_the_floors(tmp_path):
    names = ["shm/cpp/echo", "tcp/python/int", "tcp/cpp/echo", "future/then"]
    only = f"^({'|'.join(names)})$"
    table = run([sys.executable, "-m", "bench", "--quick", only, "--json", tmp_path / "rows.json"])
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert {row["name"]: row["rival"]["label"] for row in rows} == dict(
        zip(names, ["tensorpipe", "torch RPC", "tcp-spinning", "direct call"], strict=True)
    )
    assert all(row["name"] in table and row["ours"]["samples"] >= 5 for row in rows)
    python = rows[1]
    assert python["met"] == (python["rival"]["p50"] >= 8 * python["ours"]["p50"])
