"""Runs one op on the inputs that `firstdiff confirm` saved beside this file. It needs only PyTorch.

python reproduce.py [MODULE...]    # imports each MODULE first, for an op that is not PyTorch's own
"""

import ctypes
import importlib
import json
import sys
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


def run(name: str, call: dict[str, Any], saved: Tensors) -> list[torch.Tensor]:
    """Calls the op on fresh inputs. Returns what it changed in place, and then its other results."""
    space, _, base = name.partition("::")
    op = getattr(getattr(getattr(torch.ops, space), base), call["overload"] or "default")
    given = {key: decode(value, named(saved, f"input.{key}")) for key, value in call["arguments"].items()}
    keywords = {argument.name: given[argument.name] for argument in op._schema.arguments if argument.kwarg_only}
    with torch.no_grad():
        results = flatten(op(*(value for key, value in given.items() if key not in keywords), **keywords))
    changed = flatten([value for key, value in given.items() if named(saved, f"output.{key}")])
    return changed + [result for result in results if not any(result is tensor for tensor in changed)]


def joined(tensors: list[torch.Tensor]) -> bytes:
    copies = (tensor.cpu().flatten().clone(memory_format=torch.contiguous_format) for tensor in tensors)
    return b"".join(ctypes.string_at(copy.data_ptr(), copy.nbytes) for copy in copies)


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


if __name__ == "__main__":
    main()
