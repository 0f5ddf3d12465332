"""Plants one fault in a training job, and remembers where it went."""

import random
import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import firstdiff

# Each kind of fault, and the cause that the report must give.
CAUSES = {
    "flipped bit": "operator",
    "swapped rows": "operator",
    "flipped bit in memory": "unseen_write",
    "changed scalar": "argument",
    "extra draw": "random",
    "skipped op": "code_path",
}


@dataclass(frozen=True)
class Fault:
    kind: str
    step: int
    rank: int
    index: int  # among the step's chances for this kind
    seed: int


@dataclass
class Truth:
    """Where a fault shows: at the first op that writes, or reads, a digest; or at a line in a module."""

    step: int
    op: str = ""
    writes: int | None = None
    reads: int | None = None
    line: int | None = None
    module: str = ""


def _flip_bit(values: Any, chance: random.Random) -> None:
    element = tuple(chance.randrange(size) for size in values.shape)
    # A step count that turns negative would crash the optimizer.
    values.view(np.uint32)[element] ^= np.uint32(1 << chance.randrange(32 if values.ndim else 23))


def _swap_rows(values: Any, chance: random.Random) -> None:
    rows = chance.sample(range(len(values)), 2)
    values[rows] = values[rows[::-1]]


def _written_by(op: Any, arguments: tuple[Any, ...], result: Any) -> torch.Tensor | None:
    """The first float32 tensor that an ATen op has computed."""
    returns = op._schema.returns
    is_view = returns and returns[0].alias_info and not returns[0].alias_info.is_write
    moves_nothing = "empty" in op.name() or "_unsafe_" in op.name() or torch.Tag.inplace_view in op.tags
    if op.namespace != "aten" or is_view or moves_nothing:
        return None
    written = arguments[0] if result is None and arguments else result
    written = written[0] if isinstance(written, (tuple, list)) and written else written
    is_plain = type(written) in (torch.Tensor, torch.nn.Parameter)
    return written if is_plain and written.dtype == torch.float32 and written.is_cpu and written.numel() else None


class Injector(TorchDispatchMode):
    """With no fault it only counts the chances for each kind. The job calls the methods that are not PyTorch's."""

    def __init__(self, fault: Fault | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fault = fault
        self.truth: Truth | None = None
        self.chances: Counter[tuple[str, int]] = Counter()
        self.step = -1
        self._places: dict[tuple[str, int, str, int], int] = {}

    def _is_due(self, kind: str, index: int) -> bool:
        fault = self.fault
        return fault is not None and (fault.kind, fault.step, fault.index) == (kind, self.step, index)

    def _takes_chance(self, kind: str) -> bool:
        self.chances[kind, self.step] += 1
        return self._is_due(kind, self.chances[kind, self.step] - 1)

    def _strikes_line(self, kind: str, module: str) -> bool:
        """A line is one chance, however often recomputation runs it."""
        line = sys._getframe(2).f_lineno
        place = (kind, self.step, module, line)
        if place not in self._places:
            self._places[place] = self.chances[kind, self.step]
            self.chances[kind, self.step] += 1
        is_due = self._is_due(kind, self._places[place])
        if is_due and self.truth is None:
            self.truth = Truth(self.step, line=line, module=module)
        return is_due

    def scalar(self, module: str, value: float) -> float:
        return value * 1.5 if self._strikes_line("changed scalar", module) else value

    def keeps(self, module: str) -> bool:
        return not self._strikes_line("skipped op", module)

    def between_ops(self, module: str, tensor: torch.Tensor) -> None:
        if self._strikes_line("extra draw", module):
            torch.rand(3)
        is_first_time = self.truth is None
        if self._strikes_line("flipped bit in memory", module) and is_first_time and self.fault is not None:
            _flip_bit(tensor.detach().numpy(), random.Random(self.fault.seed))
            self.truth = Truth(self.step, reads=firstdiff.fingerprint(tensor).digest)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        written = _written_by(func, args, result)
        if written is None:
            return result
        for kind, spoil in (("flipped bit", _flip_bit), ("swapped rows", _swap_rows)):
            is_possible = kind == "flipped bit" or (written.ndim and len(written) > 1)
            if is_possible and self._takes_chance(kind) and self.fault is not None:
                spoil(written.detach().numpy(), random.Random(self.fault.seed))
                self.truth = Truth(self.step, func._schema.name, writes=firstdiff.fingerprint(written).digest)
        # An extra draw shows at the next mask, which recomputation's old ones are not.
        is_mask = func.name().startswith("aten::bernoulli_") and torch._C._current_graph_task_id() == -1
        if is_mask and self.truth and self.truth.writes is None and self.fault and self.fault.kind == "extra draw":
            self.truth = Truth(
                self.step, func._schema.name, writes=firstdiff.fingerprint(written).digest, line=self.truth.line
            )
        return result
