"""Runs one op on the inputs that `firstdiff confirm` or `audit` saved beside this file. It needs only PyTorch.

python reproduce.py [MODULE...]    # imports each MODULE first, for an op that is not PyTorch's own
"""

import ctypes
import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

OP = ""
TIMES = 10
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


def decode(value: Any, saved: list[torch.Tensor]) -> Any:
    match value:
        case list():
            return [decode(part, saved) for part in value]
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


def run(
    name: str, call: dict[str, Any], saved: Tensors, change: Callable[[Any], Any] = lambda value: value
) -> list[torch.Tensor]:
    """Calls the op on fresh inputs. Returns what it changed in place, and then its other results."""
    space, _, base = name.partition("::")
    op = getattr(getattr(getattr(torch.ops, space), base), call["overload"] or "default")
    given = {key: change(decode(value, named(saved, f"input.{key}"))) for key, value in call["arguments"].items()}
    with torch.no_grad():
        results = flatten(call_op(op, list(given.values())))
    changed = flatten([value for key, value in given.items() if named(saved, f"output.{key}")])
    return changed + [result for result in results if not any(result is tensor for tensor in changed)]


def joined(tensors: list[torch.Tensor]) -> bytes:
    copies = (tensor.cpu().flatten().clone(memory_format=torch.contiguous_format) for tensor in tensors)
    return b"".join(ctypes.string_at(copy.data_ptr(), copy.nbytes) for copy in copies)


def compare_twins(call: dict[str, Any], saved: Tensors) -> None:
    own = run(OP, call, saved)[0]
    for title, change in (("on contiguous copies", contiguous), ("in float64", widened)):
        try:
            twin = run(OP, call, saved, change)[0]
        except Exception as error:
            print(f"  {title}: {error!a:.200}")
            continue
        error_size = torch.dist(widened(own * 1.0), widened(twin * 1.0)) / widened(twin * 1.0).norm()
        counts = [
            f"{len(torch.unique(x))} distinct values and {int((x == 0).sum())} zeros" for x in (twin.real, own.real)
        ]
        print(f"  {title}: relative error {float(error_size):.3g}; {counts[0]}, against {counts[1]}")


def main() -> None:
    sys.path.insert(0, "")
    for module in sys.argv[1:]:
        importlib.import_module(module)
    space, _, base = OP.partition("::")
    if not hasattr(getattr(torch.ops, space), base):
        sys.exit(f"{OP!a} is not registered here; name the module that registers it: python reproduce.py MODULE")
    runs = {path.parent.name.upper(): read(path.parent) for path in sorted(Path(__file__).parent.glob("?/call.json"))}
    outputs = {side: joined(named(saved, "output")) for side, (_, saved) in runs.items()}
    print(f"{OP!a} with PyTorch {torch.__version__} on {torch.backends.cpu.get_cpu_capability()}")
    for side, (call, saved) in runs.items():
        settings = call["settings"]
        torch.set_num_threads(settings["threads"])
        torch.set_default_dtype(getattr(torch, settings["default_dtype"]))
        torch.use_deterministic_algorithms(settings["deterministic"], warn_only=True)
        torch._C._set_mkldnn_enabled(settings["mkldnn"])
        torch.set_float32_matmul_precision(settings["matmul_precision"])
        results = [joined(run(OP, call, saved)) for _ in range(TIMES)]
        print(f"run {side}, which had {settings!a}:")
        matches = ", ".join(f"{results.count(output)} as saved from {other}" for other, output in outputs.items())
        print(f"  {TIMES} calls; distinct results: {len(set(results))}; {matches}")
        if call.get("has_twins"):
            compare_twins(call, saved)


if __name__ == "__main__":
    main()
