"""A run's results, as bytes that are taken from the tensors in a run that firstdiff has no part in.

A result is known by its step and by what it is, such as (2, "gradients"). Two runs differ if a result that both have
does. Tensors are listed in the order of the model's definition, which no refactor changes, so names play no part.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

Value = tuple[torch.dtype, torch.Size, bytes]


def _values(item: Any) -> Iterator[Value]:
    if isinstance(item, torch.Tensor):
        dense = item.detach().to_dense().contiguous()
        yield item.dtype, item.shape, dense.view(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(item, nn.Module):
        yield from _values([*item.parameters(), *item.buffers()])
    elif isinstance(item, (dict, list, tuple)):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _values(part)


class Truth:
    """The lines of a program that start with `#>` call this."""

    def __init__(self) -> None:
        self.step = 0
        self.results: dict[tuple[int, str], list[Value]] = defaultdict(list)

    def keep(self, name: str, *items: Any) -> None:
        self.results[self.step, name].extend(_values(items))

    def keep_gradient(self, parameter: torch.Tensor, model: nn.Module) -> None:
        """For an optimizer inside backward, which leaves no gradient for the end of the step."""
        places = [place for place, other in enumerate(model.parameters()) if other is parameter]
        self.keep(f"gradient {places}", parameter.grad)

    def end_step(
        self,
        modules: list[nn.Module],
        loose: list[torch.Tensor],
        optimizers: list[torch.optim.Optimizer],
        updated: Iterable[torch.Tensor],
    ) -> None:
        """`loose` are the parameters outside modules, and `updated` those whose gradients this step has used."""
        parameters = [*(parameter for module in modules for parameter in module.parameters()), *loose]
        is_updated = set(updated)
        states = {parameter: state for optimizer in optimizers for parameter, state in optimizer.state.items()}
        self.keep("gradients", [parameter.grad for parameter in parameters if parameter in is_updated])
        self.keep("parameters and buffers", modules, loose)
        self.keep("optimizer state", [sorted(states.get(parameter, {}).items()) for parameter in parameters])
        self.step += 1


def first_difference(a: Truth, b: Truth) -> tuple[int, str] | None:
    return next((key for key, values in a.results.items() if b.results.get(key, values) != values), None)
