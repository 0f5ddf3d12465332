"""An opaque kernel that copies a tensor, in forward and in backward, with a gain that only its numbers show.

The gain is no argument of the op, so a trace holds nothing of it but the result.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from .plan import Gain


@dataclass
class State:
    gain: Gain | None = None
    step: int = 0
    has_changed_values: bool = False
    reaches_loss: bool = False  # a router may return logits that nothing reads


state = State()


def _apply(x: Tensor, direction: str) -> Tensor:
    gain = state.gain
    state.reaches_loss |= direction == "backward"
    if gain is None or not gain.size or (gain.direction, gain.step) != (direction, state.step):
        return x.clone()
    exact = x.double()
    if x.dtype == torch.bfloat16:
        # A wrong kernel errs before it rounds, but x is rounded already, and a gain below half a unit in its last
        # place would round back to x. So draw the value that the kernel had from those that round to x.
        unit = (exact - torch.nextafter(x, torch.zeros_like(x))).abs()
        exact = exact + unit * (torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) - 0.5)
    result = torch.empty_like(x).copy_(exact * (1 + gain.size))
    state.has_changed_values |= not torch.equal(result, x)
    return result


@torch.library.custom_op("calibration::kernel", mutates_args=())
def kernel(x: Tensor) -> Tensor:
    return _apply(x, "forward")


@torch.library.custom_op("calibration::kernel_backward", mutates_args=())
def kernel_backward(x: Tensor) -> Tensor:
    return _apply(x, "backward")


def _placements(x: Any) -> list[Any]:
    """The kernel is linear and elementwise, so its result is placed as its input is."""
    return [([placement], [placement]) for placement in (Replicate(), Partial(), *map(Shard, range(x.ndim)))]


kernel.register_autograd(lambda _, gradient: kernel_backward(gradient))
for _kernel in (kernel, kernel_backward):
    _kernel.register_fake(torch.empty_like)
register_sharding([torch.ops.calibration.kernel.default, torch.ops.calibration.kernel_backward.default])(_placements)


def plant(module: nn.Module) -> None:
    """Makes the kernel the last op of a module's forward, ahead of any hook on its output."""
    original = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        return (kernel(output[0]), *output[1:]) if isinstance(output, tuple) else kernel(output)

    module.forward = forward
