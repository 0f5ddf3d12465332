"""The facts of a trace, which are keys with values: the command, versions, hardware, numeric settings and ranks."""

import contextlib
import ctypes
import linecache
import os
import platform
import shlex
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .bindings import encode
from .trace import Trace

_LONGEST_VERSION = 64
# What chooses a GPU's kernels, with its getter in torch._C. Older releases lack some.
_GPU_SETTINGS = {
    "deterministic_warn_only": "_get_deterministic_algorithms_warn_only",
    "cudnn": "_get_cudnn_enabled",
    "cudnn_attention": "_get_cudnn_sdp_enabled",
    "efficient_attention": "_get_mem_efficient_sdp_enabled",
    "math_attention": "_get_math_sdp_enabled",
    "math_attention_reduced_precision": "_get_math_sdp_allow_fp16_bf16_reduction",
    "attention_priority": "_get_sdp_priority_order",
    "fp16_reduced_precision_reduction": "_get_cublas_allow_fp16_reduced_precision_reduction",
    "bf16_reduced_precision_reduction": "_get_cublas_allow_bf16_reduced_precision_reduction",
    "fp16_accumulation": "_get_cublas_allow_fp16_accumulation",
    "blas_library": "_get_blas_preferred_backend",
    "sm_carveout": "_get_sm_carveout_experimental",
}

# The traces that have their token. A process may make several recordings with one process group.
_traces_with_token: weakref.WeakSet[Trace] = weakref.WeakSet()
_token_count = 0
_inherited_group: weakref.ref[Any] | None = None


def _cpu_model() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if line.startswith(("model name", "CPU part")):
                return line.partition(":")[2].strip()
    return platform.machine()


def _record_slurm_rank(trace: Trace) -> None:
    """A Slurm task is taken for a rank until something better is known, in case it dies before it joins a group."""
    task, tasks = (os.environ.get(name, "") for name in ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
    if task.isdecimal() and tasks.isdecimal() and int(tasks) > 1 and "RANK" not in os.environ:
        trace.fact("process.rank", task)
        trace.fact("process.world_size", tasks)


def _record_job_token(trace: Trace) -> None:
    """Ties together the ranks of one job, on whichever machines they run.

    The first rank to reach the group's store leaves a token there for all. Neither call waits for another rank.
    """
    global _token_count
    is_inherited = _inherited_group is not None and _inherited_group() is dist.group.WORLD
    if trace in _traces_with_token or is_inherited or dist.get_world_size() == 1:
        return
    _traces_with_token.add(trace)
    _token_count += 1
    # Without a token, files are still tied by their launches.
    with contextlib.suppress(RuntimeError, ValueError):
        store = dist.distributed_c10d._get_default_store()
        token = store.compare_set(f"firstdiff/{_token_count}/token", "", os.urandom(8).hex())
        arrival = store.add(f"firstdiff/{_token_count}/arrivals", 1)
        trace.fact("process.meeting", token.decode())
        trace.fact("process.arrival", arrival)


def _after_fork() -> None:
    """A child shares its parent's connection to the store, and would garble it."""
    global _inherited_group, _token_count
    _token_count = 0
    if dist.is_available() and dist.is_initialized():
        _inherited_group = weakref.ref(dist.group.WORLD)


os.register_at_fork(after_in_child=_after_fork)


def record_start(trace: Trace) -> None:
    trace.fact("process.command", shlex.join(sys.orig_argv))
    trace.fact("process.python", sys.executable)
    with contextlib.suppress(OSError):
        trace.fact("process.directory", Path.cwd())
    for key, variable in (("rank", "RANK"), ("world_size", "WORLD_SIZE"), ("local_rank", "LOCAL_RANK")):
        if os.environ.get(variable, "").isdecimal():
            trace.fact(f"process.{key}", os.environ[variable])
    _record_slurm_rank(trace)
    trace.fact("python.version", platform.python_version())
    trace.fact("torch.version", torch.__version__)
    trace.fact("torch.commit", torch.version.git_version)
    if torch.version.cuda:
        trace.fact("cuda.version", torch.version.cuda)
    trace.fact("cpu.model", _cpu_model())
    trace.hook.environment()


def record_ranks(trace: Trace) -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        trace.fact("process.rank", torch.distributed.get_rank())
        trace.fact("process.world_size", torch.distributed.get_world_size())
        _record_job_token(trace)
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
    lazy_objects = attributes.get("_objects")
    return attributes.get("__version__", lazy_objects.get("__version__") if isinstance(lazy_objects, dict) else None)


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


def _loaded_version(library: str, function: str) -> int | None:
    """From a function that takes the address of its answer, in a library that the job has loaded."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        getattr(ctypes.CDLL(library, os.RTLD_NOLOAD), function)(ctypes.byref(version))
    return version.value or None


def _driver_release() -> str | None:
    with contextlib.suppress(OSError):
        return Path("/sys/module/nvidia/version").read_text("ascii", "replace").strip()
    return None


def _cublas_version() -> int | None:
    with contextlib.suppress(OSError, AttributeError):
        library = ctypes.CDLL(f"libcublasLt.so.{(torch.version.cuda or '').partition('.')[0]}", os.RTLD_NOLOAD)
        return int(library.cublasLtGetVersion())
    return None


def _record_gpu(trace: Trace) -> None:
    """The libraries' versions are of those that are loaded, which need not be those that PyTorch was built with."""
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    trace.fact("gpu.model", gpu.name)
    trace.fact("gpu.multiprocessors", gpu.multi_processor_count)
    cudnn = getattr(torch._C, "_cudnn", None)
    versions = {
        "driver": _driver_release() or _loaded_version("libcuda.so.1", "cuDriverGetVersion"),
        "cublas": _cublas_version(),
        "cudnn": cudnn and cudnn.getVersionInt(),
        "nccl": _loaded_version("libnccl.so.2", "ncclGetVersion"),
    }
    for name, version in versions.items():
        if version:
            trace.fact(f"cuda.{name}_version", version)


def _record_gpu_settings(trace: Trace) -> None:
    for name, getter in _GPU_SETTINGS.items():
        if hasattr(torch._C, getter):
            trace.fact(f"setting.{name}", getattr(torch._C, getter)())
    if precision_of := getattr(torch._C, "_get_fp32_precision_getter", None):
        for op in ("matmul", "conv", "rnn"):
            trace.fact(f"setting.cuda_{op}_fp32_precision", precision_of("cuda", op))


def record_environment(trace: Trace) -> None:
    """Facts that are known only once the job has set itself up. It never initialises CUDA itself."""
    trace.hook.environment()
    trace.fact("cpu.capability", torch.backends.cpu.get_cpu_capability())
    for name, version in _packages():
        trace.fact(f"package.{name}", version)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        _record_gpu(trace)
    record_ranks(trace)


def record_settings(trace: Trace) -> None:
    """Cheap enough to look at after every step."""
    trace.fact("setting.threads", torch.get_num_threads())
    trace.fact("setting.default_dtype", torch.get_default_dtype())
    trace.fact("setting.deterministic_algorithms", torch.are_deterministic_algorithms_enabled())
    trace.fact("setting.mkldnn", torch._C._get_mkldnn_enabled())
    trace.fact("setting.flash_attention", torch._C._get_flash_sdp_enabled())
    trace.fact("setting.cudnn_benchmark", torch._C._get_cudnn_benchmark())
    trace.fact("setting.cudnn_deterministic", torch._C._get_cudnn_deterministic())
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        _record_gpu_settings(trace)
    # These raise in a job that mixes the old and the new way to set them.
    with contextlib.suppress(RuntimeError):
        trace.fact("setting.float32_matmul_precision", torch.get_float32_matmul_precision())
        trace.fact("setting.cudnn_tf32", torch._C._get_cudnn_allow_tf32())


def record_notebook_cells(trace: Trace) -> None:
    for file, entry in list(linecache.cache.items()):
        if ("ipykernel" in file or file.startswith("<ipython-input")) and len(entry) == 4 and entry[1] is None:
            trace.hook.source(encode(file), encode("".join(entry[2])))
