"""Functions from real models, written as their authors would, and inputs for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def bias_gelu(x: Tensor, b: Tensor) -> Tensor:
    y = x + b
    return 0.5 * y * (1.0 + torch.tanh(0.7978845608 * (y + 0.044715 * y * y * y)))


def rms_norm(x: Tensor, w: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * w


def softmax(x: Tensor, b: Tensor) -> Tensor:
    e = torch.exp(x + b - (x + b).amax(-1, keepdim=True))
    return e / e.sum(-1, keepdim=True)


def layer_norm(x: Tensor, residual: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.layer_norm(x + residual, (x.shape[-1],), w, b)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    rotated = torch.cat((-x[..., half:], x[..., :half]), dim=-1)
    return x * cos + rotated * sin


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return -F.log_softmax(logits, dim=-1).gather(1, target.unsqueeze(1)).mean()


def adam(p: Tensor, g: Tensor, m: Tensor, v: Tensor, lr: float, step: int) -> Tensor:
    m.mul_(0.9).add_(g, alpha=0.1)
    v.mul_(0.999).addcmul_(g, g, value=0.001)
    denominator = (v / (1 - 0.999**step)).sqrt() + 1e-8
    return p.addcdiv_(m, denominator, value=-lr / (1 - 0.9**step))


def column_stats(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.mean(0), (x * x).mean(0)


def masked_attention(scores: Tensor, mask: Tensor) -> Tensor:
    return F.softmax((scores * 0.125).masked_fill(mask, float("-inf")), dim=-1)


def half_rms_norm(x: Tensor, w: Tensor) -> Tensor:
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def mlp(x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> Tensor:
    for i in range(len(weights)):
        x = x + F.gelu(F.linear(x, weights[i], biases[i]))
    return x


@dataclass(frozen=True)
class Case:
    function: Callable[..., Any]
    rows: int
    columns: int

    @property
    def name(self) -> str:
        return f"{self.function.__name__}/{self.rows}x{self.columns}"

    def arguments(self, device: str) -> tuple[Any, ...]:
        """The same every time."""
        torch.manual_seed(0)
        with torch.device(device):
            return _INPUTS[self.function](self.rows, self.columns)


def _with_a_row(rows: int, columns: int) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, columns), torch.randn(columns)


def _heads(rows: int, columns: int) -> tuple[Tensor, ...]:
    angles = torch.randn(rows, 64)
    return torch.randn(1, columns // 64, rows, 64), angles.cos(), angles.sin()


def _layers(rows: int, columns: int) -> tuple[Any, ...]:
    width = columns // 4
    weights = [torch.randn(width, width) / width**0.5 for _ in range(4)]
    return torch.randn(rows, width), weights, [torch.randn(width) for _ in weights]


_INPUTS: dict[Callable[..., Any], Callable[[int, int], tuple[Any, ...]]] = {
    bias_gelu: _with_a_row,
    rms_norm: _with_a_row,
    softmax: _with_a_row,
    layer_norm: lambda r, c: (*torch.randn(2, r, c).unbind(), torch.randn(c), torch.randn(c)),
    swiglu: lambda r, c: (torch.randn(r, c),),
    rotary: _heads,
    cross_entropy: lambda r, c: (torch.randn(r, c), torch.randint(c, (r,))),
    adam: lambda r, c: (*(torch.rand(r, c) for _ in range(4)), 1e-3, 10),
    column_stats: lambda r, c: (torch.randn(r, c),),
    masked_attention: lambda r, c: (torch.randn(r, c), torch.ones(r, c, dtype=torch.bool).triu(1)),
    half_rms_norm: lambda r, c: tuple(each.bfloat16() for each in _with_a_row(r, c)),
    mlp: _layers,
}

FUNCTIONS = list(_INPUTS)
BOUND_BY_MATRIX_PRODUCTS = [mlp]

# Within the second-level cache, the third, and beyond.
SHAPES = {
    "cpu": [(128, 512), (1024, 1024), (4096, 4096)],
    "cuda": [(1024, 1024), (16384, 4096)],
}
TINY = Case(rms_norm, 2, 8)


def cases(device: str) -> Iterator[Case]:
    return (Case(function, *shape) for function in FUNCTIONS for shape in SHAPES[device])


def case_named(name: str) -> Case:
    function, _, shape = name.partition("/")
    rows, columns = map(int, shape.split("x"))
    return Case(next(f for f in FUNCTIONS if f.__name__ == function), rows, columns)
