"""What a trace says about the process, apart from its ops: versions, hardware and numeric settings."""

import contextlib
import linecache
import os
import platform
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from . import _job
from ._hook import encode
from ._trace import Trace

_LONGEST_VERSION = 64
# The engine's methods give the values that are in force, where its config may say "auto" or nothing.
_DEEPSPEED_SETTINGS = {
    "stage": "zero_optimization_stage",
    "overlap_comm": "zero_overlap_comm",
    "contiguous_gradients": "zero_contiguous_gradients",
    "reduce_scatter": "zero_reduce_scatter",
    "reduce_bucket_size": "zero_reduce_bucket_size",
    "offload_optimizer": "zero_use_cpu_optimizer",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "train_micro_batch_size_per_gpu": "train_micro_batch_size_per_gpu",
    "gradient_clipping": "gradient_clipping",
    "fp16": "fp16_enabled",
    "bf16": "bfloat16_enabled",
}


def _cpu_model() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if line.startswith(("model name", "CPU part")):
                return line.partition(":")[2].strip()
    return platform.machine()


def note_start(trace: Trace) -> None:
    trace.fact("process.command", shlex.join(sys.orig_argv))
    trace.fact("process.python", sys.executable)
    with contextlib.suppress(OSError):
        trace.fact("process.directory", Path.cwd())
    for key, variable in (("rank", "RANK"), ("world_size", "WORLD_SIZE"), ("local_rank", "LOCAL_RANK")):
        if os.environ.get(variable, "").isdecimal():
            trace.fact(f"process.{key}", os.environ[variable])
    _job.note_task(trace)
    trace.fact("python.version", platform.python_version())
    trace.fact("torch.version", torch.__version__)
    trace.fact("torch.commit", torch.version.git_version)
    if torch.version.cuda:
        trace.fact("cuda.version", torch.version.cuda)
    trace.fact("cpu.model", _cpu_model())
    trace.hook.environment()


def note_ranks(trace: Trace) -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        trace.fact("process.rank", torch.distributed.get_rank())
        trace.fact("process.world_size", torch.distributed.get_world_size())
        _job.note_meeting(trace)
        for group, ranks in list(torch.distributed.distributed_c10d._world.pg_group_ranks.items()):
            # A rank that is not in a group holds a number in its place.
            if isinstance(group, torch.distributed.ProcessGroup):
                trace.fact(f"group.{group.group_name}", ",".join(map(str, ranks)))


def _attributes(module: object) -> dict[str, Any]:
    """Through __dict__, since looking an attribute up may make a lazy module import things."""
    attributes: dict[str, Any] = object.__getattribute__(module, "__dict__") if isinstance(module, type(sys)) else {}
    return attributes


def _version(module: object) -> object:
    attributes = _attributes(module)
    # The lazy modules of transformers and diffusers keep it here until it is first asked for.
    held_back = attributes.get("_objects")
    return attributes.get("__version__", held_back.get("__version__") if isinstance(held_back, dict) else None)


def _is_outermost(name: str) -> bool:
    """A namespace, such as megatron, has no version of its own: its members do."""
    top, _, rest = name.partition(".")
    if top in sys.stdlib_module_names or top in ("torch", "__main__", "__mp_main__"):
        return False
    return not rest or ("." not in rest and _attributes(sys.modules.get(top)).get("__file__") is None)


def _packages() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        if _is_outermost(name) and isinstance(version := _version(module), str):
            yield name, version[:_LONGEST_VERSION]


def note_surroundings(trace: Trace) -> None:
    """What is known only once the job has set itself up. It starts nothing that the job has not."""
    trace.hook.environment()
    trace.fact("cpu.capability", torch.backends.cpu.get_cpu_capability())
    for name, version in _packages():
        trace.fact(f"package.{name}", version)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        trace.fact("gpu.model", torch.cuda.get_device_name())
    note_ranks(trace)


def note_settings(trace: Trace) -> None:
    """Cheap enough to look at after every step."""
    trace.fact("setting.threads", torch.get_num_threads())
    trace.fact("setting.default_dtype", torch.get_default_dtype())
    trace.fact("setting.deterministic_algorithms", torch.are_deterministic_algorithms_enabled())
    trace.fact("setting.mkldnn", torch._C._get_mkldnn_enabled())
    trace.fact("setting.flash_attention", torch._C._get_flash_sdp_enabled())
    trace.fact("setting.cudnn_benchmark", torch._C._get_cudnn_benchmark())
    trace.fact("setting.cudnn_deterministic", torch._C._get_cudnn_deterministic())
    # These raise in a job that mixes the old and the new way to set them.
    with contextlib.suppress(RuntimeError):
        trace.fact("setting.float32_matmul_precision", torch.get_float32_matmul_precision())
        trace.fact("setting.cudnn_tf32", torch._C._get_cudnn_allow_tf32())


def note_deepspeed(trace: Trace, engine: Any) -> None:
    for name, method in _DEEPSPEED_SETTINGS.items():
        if hasattr(type(engine), method):
            trace.fact(f"setting.deepspeed.{name}", getattr(engine, method)())


def note_notebook_cells(trace: Trace) -> None:
    for file, entry in list(linecache.cache.items()):
        if ("ipykernel" in file or file.startswith("<ipython-input")) and len(entry) == 4 and entry[1] is None:
            trace.hook.source(encode(file), encode("".join(entry[2])))
