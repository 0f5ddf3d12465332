"""Replays an op inside a rerun of `firstdiff confirm`, where the job's own ops and settings are in force."""

import contextlib
import ctypes
import json
import os
import time
from pathlib import Path

import torch

from .. import _library, _reproduce
from .._fingerprint import fingerprint
from . import bindings

_LONGEST_S = 60


def settings() -> dict[str, object]:
    precision = "highest"
    # This raises in a job that mixes the old and the new way to set it.
    with contextlib.suppress(RuntimeError):
        precision = torch.get_float32_matmul_precision()
    return {
        "torch": str(torch.__version__),
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "mkldnn": torch._C._get_mkldnn_enabled(),
        "matmul_precision": precision,
    }


def _describe_call(folder: Path) -> str:
    """Writes call.json, and returns the op's name."""
    with (folder / "op.safetensors").open("rb") as file:
        labels = json.loads(file.read(int.from_bytes(file.read(8), "little")))["__metadata__"]
    call = {
        "op": labels["op"],
        "overload": labels["overload"],
        "arguments": json.loads(bindings.load().arguments()),
        "settings": settings(),
    }
    (folder / "call.json").write_text(json.dumps(call, indent=1), "utf-8")
    return str(labels["op"])


def _replay(path: bytes, times: int) -> None:
    """The job is killed afterwards, so nothing is put back."""
    folder = Path(os.fsdecode(path))
    bindings.load().mute(1)
    deadline = time.monotonic() + _LONGEST_S
    with (folder / "replays.txt").open("w", encoding="utf-8", buffering=1) as lines, torch._C.DisableTorchFunction():
        try:
            name = _describe_call(folder)
            call, saved = _reproduce.read(folder)
            for _ in range(times):
                if time.monotonic() < deadline:
                    results = _reproduce.run(name, call, saved)
                    print(*(f"{fingerprint(result).digest:016x}" for result in results), file=lines)
        except Exception as error:
            print(f"!the replay failed: {error!a:.500}", file=lines)


_callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_uint32)(_replay)


def install() -> None:
    _library.load().fd_set_replayer(_callback)
