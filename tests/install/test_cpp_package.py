"""A user's CMake project, which finds farcall with find_package."""

import re
import subprocess

import pytest

from environment import PROGRAMS, build
from hiding import headers_of, hiding
from tests.python.launching import master_on_loopback, run, run_together


def configure(folder, prefix, *settings):
    return ["cmake", "-S", PROGRAMS, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}", *settings]


def output_of_client(program):
    commands = ["env", "RANK=0", program, "server"], ["env", "RANK=1", program, "client"]
    return run_together(*commands, env=master_on_loopback() | {"WORLD_SIZE": "2"})[1]


def notices_in(prefix):
    return {path.stem for path in prefix.glob("share/doc/farcall/third_party/*.txt")}


@pytest.fixture(scope="module")
def programs(cpp_prefix, scratch):
    """Built without the headers of the packages that the library was built with."""
    folder = scratch / "programs"
    hidden = hiding(headers_of(notices_in(cpp_prefix)))
    control = [*hidden, "sh", "-c", "echo '#include <fmt/core.h>' | c++ -xc++ -E -"]
    assert subprocess.run(control, capture_output=True).returncode != 0, "nothing is hidden"
    build(*configure(folder, cpp_prefix))
    build(*hidden, "env", "CCACHE_DISABLE=1", "cmake", "--build", folder)
    return folder


def test_the_quickstart_works(programs):
    assert "Hello, client!" in output_of_client(programs / "hello")


def test_a_script_reaches_a_compiled_stage(programs):
    assert re.fullmatch(r"3 at stage [12]\n", run([programs / "compiles"]))


def test_only_public_headers_are_installed_and_the_notices_are(cpp_prefix):
    headers = cpp_prefix / "include/farcall"
    reached = run(["c++", "-std=c++20", "-MM", "-I", headers.parent, headers / "runtime/runtime.h"])
    assert [path for path in headers.rglob("*.h") if str(path) not in reached] == []
    assert "The farcall authors" in (cpp_prefix / "share/doc/farcall/LICENSE").read_text()
    assert notices_in(cpp_prefix) >= {"libtensorpipe-dev", "libmsgpack-cxx-dev", "libnop-dev"}


def test_a_version_can_be_asked_for(cpp_prefix, tmp_path):
    refused = subprocess.run(
        configure(tmp_path, cpp_prefix, "-DWANTED_VERSION=999"), capture_output=True, text=True
    )
    assert refused.returncode != 0
    offered = re.search(r"version: (\d+\.\d+)", refused.stderr)[1]
    build(*configure(tmp_path, cpp_prefix, f"-DWANTED_VERSION={offered}"))


def test_builtins_can_be_built_against_the_wheel(from_wheel, tmp_path):
    build(*configure(tmp_path, from_wheel.packages / "farcall"))
    build("cmake", "--build", tmp_path, "--target", "builtins")
    program = f"""if True:
        import farcall as rpc
        rpc.load_library("{tmp_path}/libbuiltins.so")
        rpc.init_rpc("solo", rank=0, world_size=1)
        print(rpc.rpc_sync("solo", rpc.builtin("echo"), ("heard",)))
        rpc.shutdown()
    """
    assert from_wheel.run("-c", program) == "heard\n"


def test_a_program_links_libtorch_before_or_after_it(cpp_prefix, with_torch, tmp_path):
    find_torch = (
        "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)"
    )
    build(*configure(tmp_path, cpp_prefix, f"-DTORCH={with_torch.run('-c', find_torch).strip()}"))
    for program in "farcall_first", "torch_first":
        build("cmake", "--build", tmp_path, "--target", program)
        assert output_of_client(tmp_path / program) == "right, 16 MiB by TensorPipe\n"
