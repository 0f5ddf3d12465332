"""The terms in which adapters say where a parameter's elements are.

For example, if a rank's flat buffer holds elements 8 to 15 of a (4, 4) weight from its own index 100, that is
`Span((4, 4), first=8, length=8, start_in_buffer=100)`. `cut` makes of it a (2, 4) view, placed at offset (2, 0).
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch


class Place(NamedTuple):
    """Where a shard lies in the whole tensor."""

    global_shape: tuple[int, ...]
    global_offset: tuple[int, ...]
    is_partial: bool


class Cut(NamedTuple):
    """A tensor that was cut out of a flat buffer. It has no place if it is the whole."""

    tensor: torch.Tensor
    place: Place | None


class Span(NamedTuple):
    """Consecutive elements of a parameter, in row-major order, that lie in a flat buffer."""

    shape: tuple[int, ...]
    first: int
    length: int
    start_in_buffer: int = 0


class Master(NamedTuple):
    """What the optimizer is given in place of the parameters, often in a longer dtype."""

    buffer: torch.Tensor
    spans: list[tuple[torch.Tensor, Span]]
    # The process group over which the whole parameters are gathered after each step, if they are.
    gathered_over: Any = None
    # False for a view of the parameter itself.
    is_copy: bool = True
    # When the step returns, the parameters have only this rank's spans of the update; or, for the second, none of it.
    is_gathered_late: bool = False
    is_copied_late: bool = False


class FrameworkStep(NamedTuple):
    """One step of a framework that wraps optimizers, and may call each any number of times.

    The fields are functions so that the recorder can call them where their failure does not reach the job.
    """

    optimizers: Callable[[], list[Any]]
    # Those of each optimizer.
    masters: Callable[[], list[list[Master]]]
    # Recorded as the facts `setting.KEY`.
    settings: Callable[[], Iterable[tuple[str, object]]]


# It is given a step, and the function that takes the step.
StepRunner = Callable[[FrameworkStep, Callable[[], Any]], Any]


def part_of(buffer: torch.Tensor, span: Span) -> Any:
    """The buffer itself where it has the parameter's shape, and so may have any strides or be a DTensor; else a cut."""
    return buffer if buffer.shape == span.shape and buffer.numel() == span.length else cut(buffer, span)


def cut(buffer: torch.Tensor, span: Span) -> Cut | None:
    """A view in the parameter's own shape where the span is whole rows, and else a flat one. It runs ops.

    None if the buffer is not in memory, as when it is swapped out.
    """
    if not buffer.is_contiguous() or buffer.numel() < span.start_in_buffer + span.length:
        return None
    values = buffer.detach().view(-1).narrow(0, span.start_in_buffer, span.length)
    total, row = math.prod(span.shape), math.prod(span.shape[1:])
    if span.length == total:
        return Cut(values.view(span.shape), None)
    if span.first % row or span.length % row:
        return Cut(values, Place((total,), (span.first,), False))
    offset = (span.first // row, *[0] * (len(span.shape) - 1))
    return Cut(values.view(-1, *span.shape[1:]), Place(span.shape, offset, False))
