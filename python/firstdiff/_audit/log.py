"""What a process leaves in the audit's folder: a log of JSON lines, and the calls that `reproduce.py` runs again.

docs/internals/audit.md lists the records.
"""

import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .. import _reproduce
from .._record import replay
from .bridge import Record
from .ops import Call
from .tensors import name_of

_MOST_SAVED_CALLS = 8
_STORED_AS = {"float": "F", "bfloat": "BF", "int": "I", "uint": "U"}


def _encode(value: Any) -> Any:
    """The inverse of `_reproduce.decode`."""
    match value:
        case list():
            return [_encode(part) for part in value]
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


class Log:
    def __init__(self, folder: str) -> None:
        self._folder, self._name = Path(folder), os.urandom(4).hex()
        self._saved: set[tuple[str, str]] = set()
        self._rank = self._world_size = 0

    def write(self, record: Record) -> None:
        if dist.is_available() and dist.is_initialized():
            self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        elif not self._world_size and (rank := os.environ.get("RANK", "")).isdecimal():
            self._rank = int(rank)
        line = json.dumps({**record, "rank": self._rank, "world_size": self._world_size, "host": platform.node()})
        with (self._folder / f"audit-{self._name}.jsonl").open("ab", buffering=0) as file:
            file.write(f"{line}\n".encode())

    def save_call(self, check: str, call: Call, results: list[torch.Tensor]) -> str | None:
        """Once for each op and check. Returns the name of a folder that is laid out as that of `confirm`."""
        if (check, call.name) in self._saved or len(self._saved) == _MOST_SAVED_CALLS:
            return None
        self._saved.add((check, call.name))
        name = f"call-{self._name}-{len(self._saved)}"
        side = self._folder / name / "a"
        side.mkdir(parents=True)
        arguments = dict(zip(call.names, call.arguments, strict=True))
        named = {f"input.{key}": value for key, value in arguments.items()}
        written = [key for key, use in zip(call.names, call.uses, strict=True) if use in "ou"]
        _write_tensors(side / "op.safetensors", {**named, f"output.{written[0] if written else 'result'}": results})
        described = {
            "op": call.name,
            "overload": call.overload,
            "arguments": {key: _encode(value) for key, value in arguments.items()},
            "settings": replay.settings(),
            "has_twins": True,
        }
        (side / "call.json").write_text(json.dumps(described, indent=1), "utf-8")
        script = Path(_reproduce.__file__).read_text("utf-8").replace('OP = ""', f"OP = {call.name!a}", 1)
        (side.parent / "reproduce.py").write_text(script, "utf-8")
        return name


def environment() -> Record:
    """For the catalogue of known issues."""
    return {"python": platform.python_version(), "torch": str(torch.__version__), "platform": sys.platform}
