"""The ops have no derivatives. A forward pass works in any mode, and a backward pass raises."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedlib.errors import Unavailable


def needs_gradient(arguments: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def without_gradient(
    name: str, run: Callable[..., Any], arguments: Sequence[Any], written: Sequence[int]
) -> Any:
    """Call `run`, so that a gradient raises if it reaches a tensor that `run` makes or changes."""
    sources = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]

    def mark(x: Any) -> Any:
        floating = isinstance(x, Tensor) and x.is_floating_point()
        return _Refusal.apply(x, name, *sources) if floating else x

    for place in written:  # first, so that autograd's objections come before any write
        mark(arguments[place])
    with torch.no_grad():
        made = run(*arguments)
    if isinstance(made, Tensor):
        return mark(made.detach())
    return made and type(made)(mark(x.detach()) for x in made)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, name: str, *sources: Tensor) -> Tensor:
        context.mark_dirty(x)
        context.op, context.layouts = name, [(t.shape, t.dtype) for t in (x, *sources)]
        return x

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refused = _refuse(gradients[0], context.op)
        first, *rest = (refused.to(dtype).expand(shape) for shape, dtype in context.layouts)
        return first, None, *rest


# torch.compile traces the backward pass together with the forward one, so an op does the raising.
@torch.library.custom_op("fusedlib::refuse_gradient", mutates_args=())
def _refuse(gradient: Tensor, name: str) -> Tensor:
    raise Unavailable(f"fusedlib.{name} serves inference, and has no gradient")


_refuse.register_fake(lambda gradient, _: gradient.new_empty((), dtype=torch.float32))
