"""The interpreter's operators give what eager torch gives, and refuse what it refuses."""

import functools
import itertools
import re
import runpy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch

import farcall as rpc
import operator_cases as cases

REALS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int32, torch.int64]
DTYPES = [*REALS, *INTEGERS, torch.bool]
TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-12, torch.float16: 4e-3, torch.bfloat16: 3e-2}
LAYOUTS = ["packed", "strided", "broadcast", "scalar", "empty", "special"]
BODIES = [
    *cases.ELEMENTWISE,
    *cases.MIXED,
    *cases.IN_PLACE,
    *cases.REDUCTIONS,
    *cases.PRODUCTS,
    *cases.SHAPES,
]

# The refusals of torch that docs/operators.md lists as computed here.
COMPUTED_ANYWAY = [
    "^$",
]

# And the other way round.
REFUSED_HERE = [
    "^$",
]

Function = Callable[..., Any]


def sample(sizes: tuple[int, ...], dtype: torch.dtype, special: bool = False) -> torch.Tensor:
    if dtype == torch.bool:
        return torch.rand(sizes) < 0.5
    if dtype in INTEGERS:  # Zeros make some operators fail, so they count as special.
        signs = torch.randint(-1, 2, sizes) if special else torch.randint(2, sizes) * 2 - 1
        return (torch.randint(1, 9, sizes) * signs).to(dtype)
    values = torch.randn(sizes, dtype=torch.float64) * 2
    if special:
        odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1.0])
        values = torch.where(torch.rand(sizes) < 0.25, odd[torch.randint(6, sizes)], values)
    return values.to(dtype)


def make_inputs(layout: str, dtype: torch.dtype, other: torch.dtype) -> list[torch.Tensor]:
    """x, y, z, i and m, the same each time."""
    torch.default_generator.manual_seed(len(layout))
    sizes = {"scalar": (), "empty": (3, 0, 6), "large": (3, 70, 300)}.get(layout, (3, 4, 6))
    x, y, z = (sample(sizes, each, layout == "special") for each in (dtype, other, dtype))
    if layout == "strided":
        x = sample((6, 3, 8), dtype).permute(1, 2, 0)[:, ::2]
        z = z.mT.contiguous().mT
    if layout == "broadcast":
        y, z = y[0, :, :1], z[:1].expand(sizes)
    return [x, y, z, torch.randint(sizes[-1] if sizes else 1, sizes), sample(sizes, torch.bool)]


@pytest.fixture(scope="module")
def functions(tmp_path_factory: pytest.TempPathFactory) -> dict[str, Function]:
    lines = ["import torch", "import torch.nn.functional as F"]
    for number, body in enumerate(BODIES):
        *statements, result = body.split("; ")
        lines += [f"def case{number}(x, y, z, i, m):"]
        lines += [f"    {line}" for line in (*statements, f"return {result}")]
    path = tmp_path_factory.mktemp("operators") / "bodies.py"
    path.write_text("\n".join(lines) + "\n")
    names = runpy.run_path(str(path))
    return {body: names[f"case{number}"] for number, body in enumerate(BODIES)}


def memory_order(tensor: torch.Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def is_view(tensor: torch.Tensor, base: torch.Tensor) -> bool:
    storage = base.untyped_storage()
    return 0 <= tensor.data_ptr() - storage.data_ptr() < storage.nbytes()


def compare(ours: Any, theirs: Any, our_x: torch.Tensor, their_x: torch.Tensor, scale: float) -> None:
    if isinstance(theirs, tuple):
        assert isinstance(ours, tuple)
        for one, other in zip(ours, theirs, strict=True):
            compare(one, other, our_x, their_x, scale)
    elif isinstance(theirs, torch.Tensor):
        tolerance = TOLERANCES.get(theirs.dtype, 0)
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
        if theirs.numel() > 0:
            assert is_view(ours, our_x) == is_view(theirs, their_x), "view"
            assert memory_order(ours) == memory_order(theirs), "strides"
    else:
        assert (type(ours), ours) == (type(theirs), theirs)


def check(function: Function, script: Function, inputs: Callable[[], list[torch.Tensor]], scale: float) -> None:
    our_inputs, their_inputs = inputs(), inputs()
    refusal = ""
    try:
        with warnings.catch_warnings(action="ignore"):
            theirs = function(*their_inputs)
    except (RuntimeError, TypeError, IndexError, ValueError) as error:
        refusal = str(error)
    try:
        ours = script(*our_inputs)
    except rpc.ScriptError as error:
        assert refusal or re.search("|".join(REFUSED_HERE), str(error)), f"ours: {error}"
        return
    if refusal:
        assert re.search("|".join(COMPUTED_ANYWAY), refusal), f"torch: {refusal}"
        return
    compare((ours, *our_inputs[:3]), (theirs, *their_inputs[:3]), our_inputs[0], their_inputs[0], scale)


def settings(body: str) -> Iterator[tuple[str, torch.dtype, torch.dtype]]:
    for layout, dtype in itertools.product(LAYOUTS, DTYPES):
        yield layout, dtype, dtype
    yield "large", torch.float32, torch.float32
    if body in cases.MIXED:
        for dtype, other in itertools.permutations(DTYPES, 2):
            yield "packed", dtype, other


@pytest.mark.parametrize("body", BODIES)
def test_an_operator_agrees_with_torch(body: str, functions: dict[str, Function]) -> None:
    script = rpc.script(functions[body])
    problems = []
    for layout, dtype, other in settings(body):
        try:
            check(functions[body], script, functools.partial(make_inputs, layout, dtype, other), 50 if layout == "large" else 2)
        except AssertionError as error:
            problems.append(f"{layout} {dtype} {other}: {error}")
    assert not problems, "\n".join(problems)


def test_every_operator_has_a_case() -> None:
    named = set(re.findall(r"\.(\w+)\(", " ".join(BODIES))) | {"matmul"}
    assert {name for name in dir(rpc.ops) if not name.endswith("_")} - named == set()
