"""A hand-written backward against finite differences of its forward.

The backward is never run again: its hooks show the gradients that the job's own call took and gave. If g goes in and
h comes out for the input x, then for any direction v the sum of h * v must be the slope of the sum of g * forward(x)
along v. Only the forward is run again, in float64 if it takes that.
"""

import enum
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, _is_setup_context_defined
from torch.utils._pytree import tree_unflatten

from .._record.sessions import comes_from_signal_handler
from .._reproduce import flatten, mapped, widened
from . import tensors
from .bridge import Record, SavedCall, Trait, Unchecked, is_suspect, traits_of
from .isolation import Isolation
from .ops import is_plain
from .tensors import distance, norm

# As shares of each element. The first is wide enough to step over a quantizer's levels, the second suits float32, and
# the third seldom crosses a kink.
_STEPS = (2.0**-6, 2.0**-11, 2.0**-18)
_QUICK_DIRECTIONS, _DIRECTIONS = 2, 6
_CUSTOM_OP = "GeneratedBackwardFor_"

Gradients = Sequence[Tensor | None]


def is_hand_written(function: Any) -> bool:
    return function.__name__.startswith(_CUSTOM_OP) or not function.__module__.startswith("torch.")


def name_of(function: Any) -> str:
    return _op_name(function.__name__) if function.__name__.startswith(_CUSTOM_OP) else str(function.__name__)


@functools.cache
def _op_name(generated: str) -> str:
    """PyTorch joins the namespace, the name and the overload with underscores, which each may also hold."""
    parts = generated.removeprefix(_CUSTOM_OP).removesuffix("_default").split("_")
    names = (f"{'_'.join(parts[:cut])}::{'_'.join(parts[cut:])}" for cut in range(1, len(parts)))
    return next((name for name in names if torch._C._jit_get_schemas_for_operator(name)), "_".join(parts))


def _is_setting(value: Any) -> bool:
    """A process group is one, since the isolation stops its collectives."""
    if torch.distributed.is_available() and isinstance(value, torch.distributed.ProcessGroup):
        return True
    return is_plain(value) or isinstance(value, enum.Enum) or type(value).__module__.startswith("torch._library.")


def _detached(values: Sequence[Tensor | None]) -> list[Any]:
    if any(type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided for x in flatten(list(values))):
        raise Unchecked("layout")
    return list(tensors.copies(mapped(list(values), Tensor.detach)))


def _arguments_of_op(args: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """A custom op's function takes the op's arguments, with their lists flattened, and then what was taken off them."""
    *values, last = args
    if hasattr(last, "input_spec"):
        *values, last = tree_unflatten(values, last.input_spec)
    return values, last.keyword_only_args


def _outputs(returned: Any) -> list[Tensor | None]:
    return [x if isinstance(x, Tensor) else None for x in (returned if isinstance(returned, tuple) else (returned,))]


class _Context(FunctionCtx):
    needs_input_grad: tuple[bool, ...] = ()


class Application:
    """One call of a `torch.autograd.Function`. It holds copies, and never the node that holds it."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not all(map(_is_setting, (*args, *kwargs.values()))) or flatten(list(kwargs.values())):
            raise Unchecked("object")
        if Trait.COMMUNICATES in traits_of(name_of(function)) and function.__name__.startswith(_CUSTOM_OP):
            raise Unchecked("collective")
        if sum(tensor.numel() for tensor in flatten(args)) > tensors.MOST_WIDE_ELEMENTS:
            raise Unchecked("size")
        self.function, self.args, self.kwargs = function, _detached(args), kwargs
        self.needs_gradient = tuple(isinstance(value, Tensor) and value.requires_grad for value in args)
        # Megatron and its like add the true gradient to this attribute, and return a dummy.
        self._is_diverted = [hasattr(value, "main_grad") for value in args]
        devices = {tensor.device.type for tensor in flatten(args)}
        self._autocast = {kind: torch.get_autocast_dtype(kind) for kind in devices if torch.is_autocast_enabled(kind)}
        self.outputs: list[Tensor | None] = []
        self._incoming: list[Tensor | None] = []
        self._given: dict[int, Tensor | None] = {}
        self.calls_collective = False

    def keep_outputs(self, returned: Any) -> None:
        self.outputs = _detached(_outputs(returned))

    def keep_incoming(self, gradients: Gradients) -> None:
        """Before the backward, which may overwrite them."""
        self._incoming = _detached(gradients)

    def measure(self, gradients: Gradients) -> Record | None:
        """`gradients` has one for each tensor among the arguments."""
        if self.calls_collective:
            return {"check": "backward", "op": name_of(self.function), "calls_collective": True}
        slots = [slot for slot, value in enumerate(self.args) if isinstance(value, Tensor)]
        given = self._given = {
            slot: gradient
            for slot, gradient in zip(slots, _detached(gradients), strict=True)
            if self.needs_gradient[slot] and not self._is_diverted[slot] and self.args[slot].numel()
        }
        pairs = [(x, g) for x, g in zip(self.outputs, self._incoming, strict=False) if x is not None and g is not None]
        everything = flatten([self.args, self._incoming, list(given.values())])
        if not all(tensor.dtype in tensors.MEASURABLE[:4] for tensor in flatten([pairs, list(given.values())])):
            raise Unchecked("layout")
        if not any(norm(g) for _, g in pairs) or not all(g.isfinite().all() for g in flatten(self._incoming)):
            return None
        record: Record = {"check": "backward", "op": name_of(self.function)}
        if all(any(tensors.are_same([output], [x]) for x in flatten(self.args)) for output, _ in pairs):
            is_changed = any(g is not None and not self._is_passed_on(g, masked=False) for g in given.values())
            return {**record, "is_identity": True, "changes_gradient": is_changed}
        with Isolation(everything) as isolation:
            probe = _Probe(self, isolation, self._incoming)
            record["forward_error"] = math.hypot(*(distance(x, y) for x, y in _paired(self.outputs, probe.base)))
            record["forward_norm"] = math.hypot(*(norm(x) for x, _ in _paired(self.outputs, probe.base)))
            dtypes = {*self._autocast.values(), *isolation.ops.dtypes, *(tensor.dtype for tensor in everything)}
            record["epsilon"] = max(tensors.epsilon_of(dtypes), tensors.product_epsilon(everything))
            record["quantizes"] = isolation.ops.quantizes
            record["inputs"] = [self._measure_input(probe, record, slot, g) for slot, g in given.items()]
        return record

    def saved(self) -> SavedCall:
        """After `measure`."""
        args, kwargs = self.args, self.kwargs
        if self.function.__name__.startswith(_CUSTOM_OP):
            args, kwargs = _arguments_of_op(args)
        incoming = [g for x, g in zip(self.outputs, self._incoming, strict=False) if x is not None]
        checked = [slot in self._given for slot, value in enumerate(self.args) for _ in flatten(value)]
        autocast = {kind: tensors.name_of(dtype) for kind, dtype in self._autocast.items()}
        details = {"check": "backward", "keywords": list(kwargs), "checked": checked, "autocast": autocast}
        arguments = {"positional": list(args), "keywords": list(kwargs.values()), "incoming": incoming}
        return SavedCall(name_of(self.function), arguments, flatten(list(self._given.values())), details)

    def _is_passed_on(self, gradient: Tensor, masked: bool) -> bool:
        return any(
            g.shape == gradient.shape and bool(((gradient == g.to(gradient.dtype)) | ((gradient == 0) & masked)).all())
            for g in flatten(self._incoming)
        )

    def _measure_input(self, probe: "_Probe", record: Record, slot: int, gradient: Tensor | None) -> Record:
        described = {
            "argument": slot,
            "layout": tensors.describe(self.args[slot])[0],
            "has_gradient": gradient is not None,
            "is_passed_on": gradient is not None and self._is_passed_on(gradient, masked=True),
        }
        gradient = torch.zeros_like(self.args[slot]) if gradient is None else gradient
        quick = {**described, **probe.measure(slot, gradient, _STEPS[1:2], _QUICK_DIRECTIONS)}
        if not is_suspect({**record, "inputs": [quick]}):
            return quick
        return {**described, **probe.measure(slot, gradient, _STEPS, _DIRECTIONS)}


def _paired(these: Gradients, those: Gradients) -> list[tuple[Tensor, Tensor]]:
    pairs = zip(these, those, strict=False)
    return [(a, b) for a, b in pairs if a is not None and b is not None and a.is_floating_point()]


class _Probe:
    """The forward, as a function of one input at a time."""

    def __init__(self, application: Application, isolation: Isolation, incoming: Gradients) -> None:
        self._application, self._isolation, self._incoming = application, isolation, incoming
        for self._dtype in (torch.float64, torch.float32):
            try:
                self.base = self._forward(lambda values: values)
                return
            except Exception as error:
                if comes_from_signal_handler(error):
                    raise
        raise Unchecked("narrow")

    def _forward(self, change: Callable[[list[Any]], list[Any]]) -> list[Tensor | None]:
        function, context = self._application.function, _Context()
        context.needs_input_grad = self._application.needs_gradient
        args = change(widened(self._application.args, self._dtype))
        leading = () if _is_setup_context_defined(function.setup_context) else (context,)  # type: ignore[no-untyped-call]
        with self._isolation.running(flatten(args)):
            return _outputs(function.forward(*leading, *args, **self._application.kwargs))

    def _terms(self, outputs: Gradients) -> Tensor:
        """Those of the sum of g * forward(x)."""
        return torch.cat(
            [(g.double() * y.double()).nan_to_num(0, 0, 0).flatten() for g, y in _paired(self._incoming, outputs)]
        )

    def _moved(self, slot: int, change: Tensor) -> Tensor:
        def move(values: list[Any]) -> list[Any]:
            return [*values[:slot], (values[slot] + change).to(self._dtype), *values[slot + 1 :]]

        return self._terms(self._forward(move))

    def measure(self, slot: int, gradient: Tensor, steps: Sequence[float], directions: int) -> Record:
        """Every figure is a root mean square over the directions."""
        x, base = self._application.args[slot].double(), self._terms(self.base)
        # Each element moves by a share of itself, so that zeros and signs stay: most kinks and poles are at zero.
        sizes = x.abs().nan_to_num(0, 0, 0) if x.any() else torch.ones_like(x)
        squares = [dict.fromkeys(("error", "slope", "size", "kink", "gap"), 0.0) for _ in steps]
        claimed_size = 0.0
        for seed in range(directions):
            direction = sizes * tensors.noise_like(x, seed)
            claimed = (gradient.double() * direction).nan_to_num(0, 0, 0)
            claimed_size += norm(claimed) ** 2
            slopes = []
            for step, sums in zip(steps, squares, strict=True):
                above, below = self._moved(slot, step * direction), self._moved(slot, -step * direction)
                slopes.append((above - below) / (2 * step))
                sums["error"] += float(claimed.sum() - slopes[-1].sum()) ** 2
                sums["slope"] += float(slopes[-1].sum()) ** 2
                sums["size"] += norm(slopes[-1]) ** 2
                sums["kink"] += (norm(above + below - 2 * base) / (2 * step)) ** 2
            for sums, (wider, narrower) in zip(squares[1:], itertools.pairwise(slopes), strict=True):
                sums["gap"] += max(distance(wider, narrower), abs(float((wider - narrower).sum()))) ** 2
        return {
            "size": math.sqrt(claimed_size / directions),
            "output_size": norm(base) if base.numel() == x.numel() else 0,
            "steps": [{key: math.sqrt(value / directions) for key, value in sums.items()} for sums in squares],
        }
