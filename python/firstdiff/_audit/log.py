"""What a process leaves in the audit's folder: a log of JSON lines, and the calls that `reproduce.py` runs again.

docs/internals/audit.md lists the records.
"""

import enum
import json
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .. import _reproduce
from .._record import replay
from .bridge import Record, SavedCall
from .tensors import name_of

_MOST_SAVED_BYTES = 2 << 30
_STORED_AS = {"float": "F", "bfloat": "BF", "int": "I", "uint": "U"}


def _encode(value: Any) -> Any:
    """The inverse of `_reproduce.decode`."""
    match value:
        case list():
            return [_encode(part) for part in value]
        case tuple():
            return {"tuple": _encode(list(value))}
        case enum.Enum():
            return {"enum": [type(value).__name__, value.name]}
        case torch.Tensor():
            layout = {"shape": list(value.shape), "strides": list(value.stride()), "offset": value.storage_offset()}
            return {"tensor": {"dtype": name_of(value.dtype), "device": str(value.device), **layout}}
        case float():
            return {"float": repr(value)}
        case complex():
            return {"complex": [repr(value.real), repr(value.imag)]}
        case torch.dtype():
            return {"dtype": name_of(value)}
        case torch.device():
            return {"device": str(value)}
    return value


def _write_tensors(path: Path, named: dict[str, Any]) -> None:
    """In the safetensors format. A dtype that it has no plain name for is stored as its bytes."""
    header, body = {}, bytearray()
    for name, value in named.items():
        for number, tensor in enumerate(_reproduce.flatten(value)):
            data = _reproduce.joined([tensor])
            kind = _STORED_AS.get(name_of(tensor.dtype).rstrip("0123456789"))
            header[f"{name}.{number}" if number else name] = {
                "dtype": f"{kind}{8 * tensor.itemsize}" if kind else "U8",
                "shape": list(tensor.shape) if kind else [len(data)],
                "data_offsets": [len(body), len(body) + len(data)],
            }
            body += data
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)


def _write_call(folder: Path, call: SavedCall) -> None:
    arguments = {key: _encode(value) for key, value in call.arguments.items()}
    described = json.dumps(
        {"op": call.op, "arguments": arguments, "settings": replay.settings(), **call.details}, indent=1
    )
    side = folder / "a"
    side.mkdir(parents=True, exist_ok=True)
    inputs = {f"input.{key}": value for key, value in call.arguments.items()}
    _write_tensors(side / "op.safetensors", {**inputs, "output": call.results})
    (side / "call.json").write_text(described, "utf-8")
    script = Path(_reproduce.__file__).read_text("utf-8").replace('OP = ""', f"OP = {call.op!a}", 1)
    (folder / "reproduce.py").write_text(script, "utf-8")


class Log:
    def __init__(self, folder: str) -> None:
        self._folder, self._name = Path(folder), os.urandom(4).hex()
        self._saved: dict[tuple[int, str], str] = {}
        self._rank = self._world_size = self._saved_bytes = 0

    def write(self, record: Record) -> None:
        if dist.is_available() and dist.is_initialized():
            self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        elif not self._world_size and (rank := os.environ.get("RANK", "")).isdecimal():
            self._rank = int(rank)
        line = json.dumps({**record, "rank": self._rank, "world_size": self._world_size, "host": platform.node()})
        with (self._folder / f"audit-{self._name}.jsonl").open("ab", buffering=0) as file:
            file.write(f"{line}\n".encode())

    def save_call(self, fault: int, op: str, make: Callable[[], SavedCall | None]) -> str | None:
        """Once for each fault of an op. Returns the name of a folder that is laid out as that of `confirm`."""
        if (fault, op) not in self._saved and self._saved_bytes < _MOST_SAVED_BYTES and (call := make()):
            name = f"call-{self._name}-{len(self._saved) + 1}"
            _write_call(self._folder / name, call)
            self._saved[fault, op] = name
            self._saved_bytes += (self._folder / name / "a" / "op.safetensors").stat().st_size
        return self._saved.get((fault, op))


def environment() -> Record:
    """For the catalogue of known issues."""
    return {"python": platform.python_version(), "torch": str(torch.__version__), "platform": sys.platform}
