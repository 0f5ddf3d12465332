"""Runs one op on the inputs that `firstdiff confirm` or `audit` saved beside this file. It needs only PyTorch.

python reproduce.py [MODULE...]    # imports each MODULE first, for an op or a backward that is not PyTorch's own
"""

import contextlib
import ctypes
import enum
import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

OP = ""
TIMES = 10
DIRECTIONS, STEP = 8, 2.0**-11
Tensors = dict[str, torch.Tensor]


def read(folder: Path) -> tuple[dict[str, Any], Tensors]:
    """The call, and each saved tensor as its bytes."""
    data = bytearray((folder / "op.safetensors").read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8:start]), torch.frombuffer(data, dtype=torch.uint8)[start:]
    saved = {name: body[slice(*entry["data_offsets"])] for name, entry in header.items() if name != "__metadata__"}
    return json.loads((folder / "call.json").read_bytes()), saved


def named(tensors: Tensors, name: str) -> list[torch.Tensor]:
    return [tensor for key, tensor in tensors.items() if key == name or key.startswith(f"{name}.")]


def rebuild(layout: dict[str, Any], saved: list[torch.Tensor]) -> torch.Tensor:
    """Strides and alignment can choose the kernel, so they are as they were."""
    dtype, shape, strides = getattr(torch, layout["dtype"]), layout["shape"], layout["strides"]
    offset, width = layout["offset"] % 64, dtype.itemsize
    size = offset + 1 + sum(max(length - 1, 0) * stride for length, stride in zip(shape, strides, strict=True))
    memory = torch.zeros(size * width, dtype=torch.uint8, device="cpu")
    if saved:
        places = torch.arange(size, device="cpu").as_strided(shape, strides, offset).flatten()
        memory.view(size, width)[places] = saved.pop(0).view(len(places), width)
    return memory.to(layout["device"]).view(dtype).as_strided(shape, strides, offset)


def find_class(base: Any, name: str) -> Any:
    """None if no imported module has defined it."""
    found = (kind if kind.__name__ == name else find_class(kind, name) for kind in reversed(base.__subclasses__()))
    return next((kind for kind in found if kind is not None), None)


def find_callable(name: str) -> Any:
    """An op, or a `torch.autograd.Function`'s apply, or None."""
    space, is_op, base = name.partition("::")
    if is_op:
        return getattr(getattr(torch.ops, space), base, None)
    return getattr(find_class(torch.autograd.Function, name), "apply", None)


def decode(value: Any, saved: list[torch.Tensor]) -> Any:
    match value:
        case list():
            return [decode(part, saved) for part in value]
        case {"tuple": parts}:
            return tuple(decode(parts, saved))
        case {"enum": [kind, member]}:
            return find_class(enum.Enum, kind)[member]
        case {"tensor": layout}:
            return rebuild(layout, saved)
        case {"float": text}:
            return float(text)
        case {"complex": parts}:
            return complex(*map(float, parts))
        case {"dtype": name}:
            return getattr(torch, name)
        case {"device": name}:
            return torch.device(name)
        case {"unknown": what}:
            raise TypeError(f"one of its arguments is {what}, which cannot be rebuilt")
    return value


def flatten(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in flatten(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def mapped(value: Any, change: Callable[[Any], Any], kinds: Any = torch.Tensor) -> Any:
    if type(value) in (list, tuple):
        return type(value)(mapped(part, change, kinds) for part in value)
    return change(value) if isinstance(value, kinds) else value


def contiguous(values: Any) -> Any:
    return mapped(values, lambda tensor: tensor.clone(memory_format=torch.contiguous_format))


def widened(values: Any, real: torch.dtype = torch.float64) -> Any:
    """Contiguous copies, with `real` in the place of each floating dtype."""

    def widen(value: torch.Tensor | torch.dtype) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(widen(value.dtype), memory_format=torch.contiguous_format, copy=True)
        return real if value.is_floating_point else real.to_complex() if value.is_complex else value

    return mapped(values, widen, torch.Tensor | torch.dtype)


def call_op(op: Any, values: list[Any]) -> Any:
    given = list(zip(op._schema.arguments, values, strict=True))
    keywords = {argument.name: value for argument, value in given if argument.kwarg_only}
    return op(*(value for argument, value in given if not argument.kwarg_only), **keywords)


def inputs(call: dict[str, Any], saved: Tensors) -> dict[str, Any]:
    return {key: decode(value, named(saved, f"input.{key}")) for key, value in call["arguments"].items()}


def run(
    name: str, call: dict[str, Any], saved: Tensors, change: Callable[[Any], Any] = lambda value: value
) -> list[torch.Tensor]:
    """Calls the op on fresh inputs. Returns what it changed in place, and then its other results."""
    op = getattr(find_callable(name), call["overload"] or "default")
    given = {key: change(value) for key, value in inputs(call, saved).items()}
    with torch.no_grad():
        results = flatten(call_op(op, list(given.values())))
    written = [key for key in given if key in call.get("written", ()) or named(saved, f"output.{key}")]
    changed = flatten([given[key] for key in written])
    return changed + [result for result in results if not any(result is tensor for tensor in changed)]


def run_forward(call: dict[str, Any], given: dict[str, Any]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each output that took a gradient, with that gradient. The forward gets copies, since it may write to them."""
    positional, keywords = mapped([given["positional"], given["keywords"]], torch.clone)
    outputs = flatten(find_callable(OP)(*positional, **dict(zip(call["keywords"], keywords, strict=True))))
    pairs = zip(outputs, given["incoming"], strict=False)
    return [(output, gradient) for output, gradient in pairs if gradient is not None and output.is_floating_point()]


def checked_inputs(call: dict[str, Any], given: dict[str, Any]) -> list[torch.Tensor]:
    return [x for x, is_checked in zip(flatten(given["positional"]), call["checked"], strict=False) if is_checked]


def run_backward(call: dict[str, Any], saved: Tensors) -> list[torch.Tensor]:
    given = inputs(call, saved)
    leaves = [x.requires_grad_() for x in checked_inputs(call, given)]
    with contextlib.ExitStack() as stack:
        for device, dtype in call["autocast"].items():
            stack.enter_context(torch.autocast(device, getattr(torch, dtype)))
        outputs, incoming = zip(*(pair for pair in run_forward(call, given) if pair[0].requires_grad), strict=True)
    return list(torch.autograd.grad(outputs, leaves, incoming, materialize_grads=True))


def slope(call: dict[str, Any], given: dict[str, Any], number: int, direction: torch.Tensor) -> float:
    """That of the sum of incoming gradient times output, as one input moves. The forward may refuse float64."""

    def total(dtype: torch.dtype, step: float) -> float:
        moved = {key: widened(value, dtype) for key, value in given.items()}
        checked_inputs(call, moved)[number].add_(step * direction)
        return sum(float((y.double() * g).nan_to_num(0, 0, 0).sum()) for y, g in run_forward(call, moved))

    try:
        return (total(torch.float64, STEP) - total(torch.float64, -STEP)) / (2 * STEP)
    except Exception:
        return (total(torch.float32, STEP) - total(torch.float32, -STEP)) / (2 * STEP)


def compare_slopes(call: dict[str, Any], saved: Tensors) -> None:
    given, generator = inputs(call, saved), torch.Generator().manual_seed(0)
    for number, (x, gradient) in enumerate(zip(checked_inputs(call, given), run_backward(call, saved), strict=True)):
        # Each element moves by a share of itself, since most kinks are at zero.
        sizes = x.double().abs().nan_to_num(0, 0, 0) if x.any() else torch.ones_like(x).double()
        directions = [sizes * torch.randn(x.shape, generator=generator).to(x.device) for _ in range(DIRECTIONS)]
        claimed = torch.tensor([float((gradient * each).nan_to_num(0, 0, 0).sum()) for each in directions])
        measured = torch.tensor([slope(call, given, number, each) for each in directions])
        largest = int(measured.abs().argmax())
        print(
            f"  gradient {number}, {list(x.shape)}: relative error {relative_error(claimed, measured):.3g} over "
            f"{DIRECTIONS} directions; in one the backward gives a slope of {claimed[largest]:.6g}, and the forward "
            f"has {measured[largest]:.6g}"
        )


def lost_update(old: torch.Tensor, wide: torch.Tensor, gain: float) -> tuple[float, float]:
    """The sum of the magnitudes of a float64 update, and that of its parts which would leave `old` as it is."""
    change = (wide - old.double()).nan_to_num(0, 0, 0) * gain
    sizes = change.abs()
    return float(sizes.sum()), float(sizes[(old.double() + change).to(old.dtype) == old].sum())


def compare_update(call: dict[str, Any], saved: Tensors) -> None:
    weights, gain = flatten(next(iter(inputs(call, saved).values()))), call["gain"]
    sums = [lost_update(old, new, gain) for old, new in zip(weights, run(OP, call, saved, widened), strict=False)]
    intended, lost = map(sum, zip(*sums, strict=True))
    rate = "" if gain == 1 else f", at the schedule's highest learning rate ({gain:.3g} times this call's)"
    print(
        f"  in {sum(map(torch.numel, weights))} sampled elements of {weights[0].dtype}, rounding drops "
        f"{lost / intended:.0%} of the update that float64 makes{rate}"
    )


def joined(tensors: list[torch.Tensor]) -> bytes:
    copies = (tensor.cpu().flatten().clone(memory_format=torch.contiguous_format) for tensor in tensors)
    return b"".join(ctypes.string_at(copy.data_ptr(), copy.nbytes) for copy in copies)


def relative_error(own: torch.Tensor, twin: torch.Tensor) -> float:
    return float(torch.dist(widened(own * 1.0), widened(twin * 1.0)) / widened(twin * 1.0).norm())


def compare_twins(call: dict[str, Any], saved: Tensors) -> None:
    """It tells of the result that is furthest off, among those that were saved: the others may be scratch memory."""
    results, outputs = run(OP, call, saved), [joined([output]) for output in named(saved, "output")]
    numbers = [number for number, result in enumerate(results) if joined([result]) in outputs] or [0]
    for title, change in (("on contiguous copies", contiguous), ("in float64", widened)):
        try:
            twins = run(OP, call, saved, change)
        except Exception as error:
            print(f"  {title}: {error!a:.200}")
            continue
        own, twin = max(((results[each], twins[each]) for each in numbers), key=lambda pair: relative_error(*pair))
        counts = [
            f"{len(torch.unique(x))} distinct values and {int((x == 0).sum())} zeros" for x in (twin.real, own.real)
        ]
        print(f"  {title}: relative error {relative_error(own, twin):.3g}; {counts[0]}, against {counts[1]}")


CHECKS = {"twins": compare_twins, "backward": compare_slopes, "update": compare_update}


def main() -> None:
    sys.path.insert(0, "")
    # A module may read the command line as it is imported.
    modules, sys.argv[1:] = sys.argv[1:], []
    for module in modules:
        if module.endswith(".py"):
            sys.path.insert(0, str(Path(module).parent))
        importlib.import_module(Path(module).stem if module.endswith(".py") else module)
    if find_callable(OP) is None:
        sys.exit(f"{OP!a} is not defined here; name the module or file that defines it: python reproduce.py MODULE")
    runs = {path.parent.name.upper(): read(path.parent) for path in sorted(Path(__file__).parent.glob("?/call.json"))}
    outputs = {side: [joined([each]) for each in named(saved, "output")] for side, (_, saved) in runs.items()}
    print(f"{OP!a} with PyTorch {torch.__version__} on {torch.backends.cpu.get_cpu_capability()}")
    for side, (call, saved) in runs.items():
        settings, check = call["settings"], call.get("check")
        torch.set_num_threads(settings["threads"])
        torch.set_default_dtype(getattr(torch, settings["default_dtype"]))
        torch.use_deterministic_algorithms(settings["deterministic"], warn_only=True)
        torch._C._set_mkldnn_enabled(settings["mkldnn"])
        torch.set_float32_matmul_precision(settings["matmul_precision"])
        calls = (run_backward(call, saved) if check == "backward" else run(OP, call, saved) for _ in range(TIMES))
        results = [tuple(joined([each]) for each in tensors) for tensors in calls]
        print(f"run {side}, which had {settings!a}:")
        # Not every result need have been saved.
        matches = ", ".join(
            f"{sum(bool(output) and set(output) <= set(result) for result in results)} as saved from {other}"
            for other, output in outputs.items()
        )
        print(f"  {TIMES} calls; distinct results: {len(set(results))}; {matches}")
        if check:
            CHECKS[check](call, saved)


if __name__ == "__main__":
    main()
