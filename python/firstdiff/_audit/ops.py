"""One call of an op against its twins: the same call again, the call on contiguous copies, and the call in float64.

The arguments are copied before the job's own call, and every twin runs on copies of those copies.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._record.sessions import comes_from_signal_handler
from .._reproduce import call_op, contiguous, flatten, mapped, widened
from . import tensors
from .bridge import Record, SavedCall, Trait, Unchecked, is_suspect, traits_of
from .isolation import Isolation, draws
from .tensors import MEASURABLE, are_same, as_reals, copies, distance, norm

_RUNS_AFTER_A_MISMATCH = 11
_NUDGES = 3
_LEAST_ADDRESS = 1 << 40
_PLAIN = (type(None), bool, int, float, complex, str, Tensor, torch.dtype, torch.device)


@functools.cache
def _find(name: str, overload: str) -> tuple[Any, list[str], int]:
    """The op, the names of its arguments, and the number of its results."""
    space, _, base = name.partition("::")
    op = getattr(getattr(getattr(torch.ops, space), base), overload or "default")
    return op, [argument.name for argument in op._schema.arguments], len(op._schema.returns)


def is_plain(value: Any) -> bool:
    """Whether a copy of it is as good as itself. An object is not, nor is a number that may be an address."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return isinstance(value, _PLAIN) and not (isinstance(value, int) and _LEAST_ADDRESS < value < 1 << 60)


class Call:
    """`uses` has a letter for each argument: it is read, lends its shape, is overwritten or updated, or is a dtype."""

    def __init__(self, name: str, overload: str, uses: str, values: list[Any]) -> None:
        self.name, self.overload, self.uses = name, overload, uses
        self.op, self.names, self._returns = _find(name, overload)
        self.traits = traits_of(name)
        self.is_aten = name.startswith("aten::")
        self.live = [getattr(torch, x) if use == "d" and x else x for use, x in zip(uses, values, strict=True)]
        self.arguments: list[Any] = []
        self.earlier_repeats: list[list[Tensor]] = []  # the results of those that the hook has done
        self._isolation: Isolation | None = None

    def keep_arguments(self) -> None:
        named = dict(zip(self.names, self.live, strict=True))
        if draws(self.op, named):
            raise Unchecked("random")
        if Trait.COMMUNICATES in self.traits:
            raise Unchecked("collective")
        if named.get("non_blocking") or named.get("pin_memory"):
            raise Unchecked("transfer")
        if not self.is_aten and not (is_plain(self.live) and flatten(self.live)):
            raise Unchecked("object")
        self.arguments = self._copied(self.live)

    @property
    def needs_no_care(self) -> bool:
        """Whether, once it has been repeated, any call of the op with the same flags can be."""
        may_draw = torch.Tag.nondeterministic_seeded in self.op.tags or "generator" in self.names
        return self.is_aten and not may_draw and "storage_offset" not in self.names

    def used(self, values: list[Any], uses: str) -> list[Tensor]:
        return flatten([value for use, value in zip(self.uses, values, strict=True) if use in uses])

    def results(self, arguments: list[Any], parts: list[Any]) -> list[Tensor]:
        """After their first result, PyTorch's forward ops often return scratch memory, or one of several ties."""

        if not self.is_aten or not flatten(parts):
            return flatten(parts) + self.used(arguments, "ou")
        if "output_mask" in self.names:
            wanted = arguments[self.names.index("output_mask")]
            return flatten([part for part, is_wanted in zip(parts, wanted, strict=False) if is_wanted])
        return flatten(parts if "backward" in self.name else parts[:1])

    def _copied(self, values: list[Any]) -> list[Any]:
        return list(copies(values, with_storages=not self.is_aten or "storage_offset" in self.names))

    def run(self, arguments: list[Any], watches_ops: bool = False) -> list[Tensor]:
        """The arguments must be its own to change."""
        with self._isolation.running(flatten(arguments), watches_ops) if self._isolation else contextlib.nullcontext():
            returned = call_op(self.op, arguments)
            return self.results(arguments, list(returned) if self._returns > 1 else [returned])

    def repeat(self) -> list[Tensor]:
        if self.earlier_repeats:
            return self.earlier_repeats.pop()
        may_write = not self.is_aten or "o" in self.uses or "u" in self.uses or "backward" in self.name
        return self.run(self._copied(self.arguments) if may_write else self.arguments)

    def try_twin(self, change: Callable[[Any], Any]) -> list[Tensor] | None:
        """None if the op does not take such arguments."""
        try:
            return self.run(change(self.arguments), watches_ops=True)
        except Exception as error:
            if comes_from_signal_handler(error):
                raise
            return None

    def saved(self, results: list[Tensor], **details: Any) -> SavedCall:
        written = [name for name, use in zip(self.names, self.uses, strict=True) if use in "ou"]
        details.update(overload=self.overload, written=written)
        return SavedCall(self.name, dict(zip(self.names, self.arguments, strict=True)), results, details)

    def check(self, results: list[Tensor], is_thorough: bool) -> Record | None:
        """None if there is nothing to judge."""
        if not results:
            raise Unchecked("side_effect")
        if self.is_aten:
            return _Comparison(self, results, [True] * len(results), set()).measure(is_thorough)
        with Isolation(flatten(self.arguments)) as self._isolation:
            trial = self.run(self._copied(self.arguments), watches_ops=True)
            is_written = [_is_all_written(result, index) for index, result in enumerate(trial)]
            if not any(is_written):
                raise Unchecked("unwritten")
            record = _Comparison(self, results, is_written, set(self._isolation.ops.dtypes)).measure(is_thorough)
        return record and {**record, "keeps_state": self._isolation.keeps_state}


def _is_all_written(result: Tensor, index: int) -> bool:
    """The trial fills new floats with NaN. Integers after the first result may be a workspace or a seed."""
    return not result.isnan().any() if result.is_floating_point() else index == 0


class _Comparison:
    def __init__(self, call: Call, results: list[Tensor], counts: list[bool], dtypes: set[torch.dtype]) -> None:
        self.call, self._counts = call, counts
        self.results = self._counted(results)
        self.inputs = call.used(call.arguments, "ru")
        self.epsilon = tensors.epsilon_of(dtypes | {tensor.dtype for tensor in self.inputs + self.results})
        if not call.is_aten or Trait.MULTIPLIES_MATRICES in call.traits:
            self.epsilon = max(self.epsilon, tensors.product_epsilon(self.inputs))
        self.outputs: list[Record] = []

    def _counted(self, results: list[Tensor]) -> list[Tensor]:
        return [result for result, counts in zip(results, self._counts, strict=True) if counts]

    def _twin(self, change: Callable[[Any], Any]) -> list[Tensor] | None:
        results = self.call.try_twin(change)
        return self._counted(results) if results is not None and len(results) == len(self._counts) else None

    def measure(self, is_thorough: bool) -> Record | None:
        runs, other = self._repeat(2 if is_thorough else 1)
        if other is None and not is_thorough:
            return None
        self.outputs = [self._describe(result) for result in self.results]
        record = {"check": "op", "op": self.call.name, "runs": runs, "epsilon": self.epsilon, "outputs": self.outputs}
        sizes = [tensor.numel() for tensor in self.inputs + self.results if tensor.ndim and tensor.numel()]
        record["longest_sum"] = max(sizes, default=1) // min(sizes, default=1)
        if other is not None:
            if not are_same(self.call.used(self.call.live, "r"), self.call.used(self.call.arguments, "r")):
                raise Unchecked("changing")
            self._add_distances("repeat_error", self.results, other)
            for output, a, b in zip(self.outputs, self.results, other, strict=True):
                output["differing"] = tensors.differing_elements(a, b)
        elif Trait.HAS_NO_TWIN not in self.call.traits:
            self._add_other_twins(record)
        if is_suspect(record):
            self._add_sensitivity()
            record["largest_input"] = max(map(tensors.largest, self.inputs), default=0)
        return record

    def _repeat(self, times: int) -> tuple[list[int], list[Tensor] | None]:
        """Numbers each run's result, from the job's own, which is 0. Also returns the first result that differs."""
        runs, distinct = [0], [self.results]
        while len(runs) <= times or (len(distinct) > 1 and len(runs) < _RUNS_AFTER_A_MISMATCH and len(distinct) < 3):
            again = self._counted(self.call.repeat())
            runs.append(next((i for i, known in enumerate(distinct) if are_same(known, again)), len(distinct)))
            if runs[-1] == len(distinct):
                distinct.append(again)
        return runs, distinct[1] if len(distinct) > 1 else None

    def _describe(self, result: Tensor) -> Record:
        largest = max((tensor.numel() for tensor in self.inputs), default=1)
        return {
            "dtype": tensors.name_of(result.dtype),
            "elements": result.numel(),
            "terms": largest // max(result.numel(), 1),
            "norm": norm(result),
        }

    def _add_distances(self, key: str, these: list[Tensor] | None, those: list[Tensor] | None) -> None:
        for output, a, b in zip(self.outputs, these or (), those or (), strict=False):
            output[key] = distance(a, b)

    @functools.cached_property
    def _can_widen(self) -> bool:
        floats = [tensor for tensor in self.inputs + self.results if tensor.is_floating_point() or tensor.is_complex()]
        return (
            any(tensor.dtype in MEASURABLE for tensor in self.inputs)
            and all(tensor.dtype in MEASURABLE for tensor in floats + self.results[:1])
            and sum(tensor.numel() for tensor in floats) <= tensors.MOST_WIDE_ELEMENTS
        )

    @functools.cached_property
    def _wide(self) -> list[Tensor] | None:
        return self._twin(widened) if self._can_widen else None

    def _add_other_twins(self, record: Record) -> None:
        # Rounding may flip an integer that is computed from floats.
        is_steady = self.results[0].dtype in MEASURABLE or not any(x.is_floating_point() for x in self.inputs)
        is_shifted = not self.call.is_aten and any(tensor.storage_offset() for tensor in self.inputs)
        is_small = sum(tensor.numel() for tensor in self.inputs) <= tensors.MOST_WIDE_ELEMENTS
        if is_steady and is_small and (is_shifted or not all(x.is_contiguous() for x in flatten(self.call.arguments))):
            packed = self._twin(contiguous)
            self._add_distances("contiguous_error", self.results, packed)
            self._add_distances("contiguous_wide_error", packed, self._wide)
        self._add_distances("wide_error", self.results, self._wide)
        record["lacks_wide"] = self._wide is None and any(result.dtype in MEASURABLE for result in self.results[:1])
        record["lacks_wide"] &= any(tensor.dtype in MEASURABLE for tensor in self.inputs)
        is_backward = torch._C._current_graph_task_id() != -1
        for output, result, wide in zip(self.outputs, self.results, self._wide or (), strict=False):
            if is_backward and result.dtype == torch.float16 and wide.shape == result.shape:
                sizes = wide.abs().nan_to_num(0, 0, 0)
                flushed = (wide.half() == 0) & (wide != 0) & (result == 0)
                output.update(flushed=int(flushed.sum()), flushed_share=float(sizes[flushed].sum() / sizes.sum()))

    def _add_sensitivity(self) -> None:
        """How far the result moves when the inputs move by one rounding. No kernel can be expected to do better."""
        change, base = (widened, self._wide) if self._wide else (contiguous, self._twin(contiguous))
        for output in self.outputs:
            output["sensitivity"] = 0 if base else math.inf
        # PyTorch may add up in order. Partial sums then grow with the terms' magnitudes, as a nudge upwards does.
        seeds = [*range(_NUDGES), *([None] if self.call.is_aten else [])]
        for seed in seeds if base else ():
            nudged = self._twin(functools.partial(self._nudged, change, seed))
            for output, a, b in zip(self.outputs, base or (), nudged or (), strict=False):
                is_lost = a.shape != b.shape or bool((as_reals(a).isfinite() != as_reals(b).isfinite()).any())
                output["sensitivity"] = max(output["sensitivity"], math.inf if is_lost else distance(a, b))

    def _nudged(self, change: Callable[[Any], Any], seed: int | None, arguments: Any) -> Any:
        seeds = itertools.count((seed or 0) << 20)

        def nudge(tensor: Tensor) -> Tensor:
            if tensor.dtype not in MEASURABLE:
                return tensor
            if seed is None:
                return tensor + self.epsilon * tensor.abs()
            return (tensor * (1 + self.epsilon * tensors.noise_like(tensor, next(seeds)))).to(tensor.dtype)

        return mapped(change(arguments), nudge)
