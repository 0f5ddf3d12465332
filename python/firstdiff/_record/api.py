"""Starts recordings: for `firstdiff record`, and for `firstdiff.record` in a program. Importing it needs no torch."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import hashlib
import importlib
import itertools
import operator
import os
import random
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from .. import _library
from .._library import report_problem
from .._report import Error
from .build import BuildError

if TYPE_CHECKING:
    from torch import Tensor

    from .sessions import Options, Session


def parse_steps(steps: str | None) -> tuple[int, int | None]:
    first, colon, end = (steps or ":").partition(":")
    if colon and all(part.isdecimal() for part in (first, end) if part) and (not end or int(first or 0) < int(end)):
        return int(first or 0), int(end) if end else None
    raise Error(f"steps={steps!r} is not a range; write it as '10:20', which records steps 10 to 19")


def _parse_ranks(ranks: str | Iterable[int] | None) -> tuple[range, ...]:
    if ranks is None:
        return ()
    words = ranks.split(",") if isinstance(ranks, str) else map(str, ranks if isinstance(ranks, Iterable) else [ranks])
    matches = [re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9}))?", word) for word in words]
    ranges = tuple(range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0) for match in matches)
    if ranges and all(ranges):
        return ranges
    raise Error(f"ranks={ranks!r} is not a list of ranks; write it as [0, 8] or '0,8-15'")


def _make_options(
    folder: str, steps: str | None, level: str, last: int | None, ranks: str | Iterable[int] | None
) -> Options:
    from .sessions import Options

    if level not in ("full", "light"):
        raise Error(f"level={level!r} is not a level; choose 'full' or 'light'")
    if last is not None and not (type(last) is int and 0 < last < 2**32):
        raise Error(f"last={last!r} is not a number of steps; give a whole number above 0, such as 10")
    if ranks is not None and level == "light":
        raise Error("ranks= sets every rank's level; leave out level=")
    return Options(os.path.abspath(folder), *parse_steps(steps), level == "light", last or 0, _parse_ranks(ranks))


def _options_from_environment(folder: str) -> Options:
    last = os.environ.get("FIRSTDIFF_LAST")
    if last and not last.isdecimal():
        raise Error(f"FIRSTDIFF_LAST={last!r} is not a number of steps; unset it, and use --last")
    level = os.environ.get("FIRSTDIFF_LEVEL") or "full"
    ranks = os.environ.get("FIRSTDIFF_RANKS") or None
    return _make_options(folder, os.environ.get("FIRSTDIFF_STEPS"), level, int(last) if last else None, ranks)


def _pin_numpy(seed: int) -> bool:
    try:
        numpy_random: Any = importlib.import_module("numpy.random")
    except ImportError:
        return False
    import torch

    numpy_random.seed(seed)
    counter = itertools.count()

    def entropy(bits: int) -> int:
        """For default_rng() with no seed. A loader gives each worker and epoch another initial seed."""
        key = f"{torch.initial_seed()} {next(counter)}".encode()
        return int.from_bytes(hashlib.shake_256(key).digest(bits // 8), "little")

    numpy_random.bit_generator.randbits = entropy
    return True


def _pin_attention() -> None:
    """Chooses attention kernels as the strict mode would. hook/determinism.cpp has the reason."""
    import torch
    from torch.nn import attention

    from .._patching import Function, replace
    from . import bindings

    def without_cudnn(choose: Function) -> Function:
        def choosing(backends: Iterable[Any], *args: Any, **kwargs: Any) -> None:
            choose(backends, *args, **kwargs)
            leave_out_cudnn()

        return choosing

    def leave_out_cudnn() -> None:
        # It has no deterministic form. Only the math kernel is sure to take every input in its place.
        if torch._C._get_math_sdp_enabled() and torch.are_deterministic_algorithms_enabled():
            torch._C._set_sdp_use_cudnn(False)

    if not bindings.load().pin_attention():
        raise Error("attention cannot be made deterministic in this PyTorch; record without --deterministic")
    if torch.version.cuda:
        leave_out_cudnn()
        if not hasattr(attention._sdpa_kernel, "__wrapped__"):
            replace(without_cudnn, "_sdpa_kernel", attention)


def _pin() -> str:
    """`--deterministic`: sets seeds and flags, and returns a sentence that says which.

    Each rank gets its own seed. The command sets the variables that must be there before the process starts.
    """
    import torch

    rank = os.environ.get("RANK", "")
    seed = int(rank) if rank.isdecimal() else 0
    random.seed(seed)
    torch.manual_seed(seed)
    has_numpy = _pin_numpy(seed)
    torch.use_deterministic_algorithms(True, warn_only=True)
    # Filling new memory with NaN would make a read of it repeat, and so hide that it is a bug.
    importlib.import_module("torch.utils.deterministic").fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    _pin_attention()
    return (
        f"seeded random{', numpy' if has_numpy else ''} and torch with the rank; turned on PyTorch's and cuDNN's "
        "deterministic algorithms, and turned off cuDNN's benchmark"
    )


def _start(options: Options, deterministic: bool, joins_late: bool) -> Session:
    from . import patches
    from .sessions import Session

    if deterministic:
        options = dataclasses.replace(options, pinned=_pin())
    patches.install()
    return Session(options, joins_late)


def _make_folder(folder: str) -> None:
    """`firstdiff record -- srun ...` made the run on its own node, and other nodes may have other disks."""
    if os.environ.get("FIRSTDIFF_LAUNCH"):
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)


def start_from_environment() -> None:
    """Called when a process under `firstdiff record` has imported torch."""
    folder = os.environ.get("FIRSTDIFF_RUN")
    if not folder:
        return
    try:
        from . import bindings, sessions

        _make_folder(folder)
        bindings.load()
        if os.environ.get("FIRSTDIFF_CONFIRM"):
            from . import replay

            replay.install()
        # Where one `firstdiff record` runs inside another, each has a sitecustomize that calls this.
        if sessions.current is None:
            _start(_options_from_environment(folder), bool(os.environ.get("FIRSTDIFF_DETERMINISTIC")), False)
    except (BuildError, Error) as error:
        report_problem(folder, f"the job runs unrecorded: {error}")
    except Exception as error:
        report_problem(folder, f"the job runs unrecorded: {error!r}; run `firstdiff doctor` with its Python")


def _create_run(folder: str) -> None:
    command = (ctypes.c_char_p * (len(sys.orig_argv) + 1))(*map(os.fsencode, sys.orig_argv), None)
    message = _library.Message()
    if _library.load().fd_run_create(os.fsencode(folder), command, ctypes.byref(message)):
        raise Error(str(message))


def _share_from_first_rank(text: str) -> str:
    """Through the store. A broadcast over NCCL would use the current GPU, which the job may not have chosen yet."""
    import torch.distributed as dist

    if dist.get_backend() in ("mpi", "fake"):
        # They have no store to speak of.
        texts = [text]
        dist.broadcast_object_list(texts, src=0)
        return texts[0]
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    key = f"firstdiff/run/{store.add(f'firstdiff/runs of {rank}', 1)}"
    if rank != 0:
        text = store.get(key).decode(errors="replace")
        store.set(f"{key}/{rank}", "")
    elif dist.get_world_size() > 1:
        store.set(key, text.encode(errors="replace").decode())
        # The store may live in this process, which a failure ends.
        store.wait([f"{key}/{other}" for other in range(1, dist.get_world_size())])
    return text


def _create_shared_run(folder: str) -> None:
    """In a distributed job rank 0 creates the run, and all ranks hear how that went."""
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()):
        _create_run(folder)
        return
    failure = ""
    if dist.get_rank() == 0:
        try:
            _create_run(folder)
        except Error as error:
            failure = str(error)
    if failure := _share_from_first_rank(failure):
        raise Error(failure)
    os.makedirs(folder, exist_ok=True)


def _dump_variables(dump: str | Iterable[str], limit: int | None) -> dict[str, str]:
    patterns = [dump] if isinstance(dump, str) else list(dump)
    if not all(pattern and pattern.isprintable() for pattern in patterns):
        raise Error(f"dump={dump!r} is not a pattern; name an op or a module, such as 'aten::mm' or 'blocks.*'")
    if limit is not None and not 0 < operator.index(limit) < 2**63:
        raise Error(f"dump_limit={limit!r} is not a size; give a number of bytes above 0")
    variables = {"FIRSTDIFF_DUMP": "\n".join(patterns)}
    return variables if limit is None else {**variables, "FIRSTDIFF_DUMP_LIMIT": str(limit)}


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """The recorder reads these as it opens."""
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(earlier)


def _warn_if_dump_stopped(folder: str) -> None:
    with contextlib.suppress(OSError):
        reason = Path(folder, "tensors", "stopped.txt").read_text("utf-8", "replace")
        print(f"firstdiff: warning: not all tensors were saved: {reason}", file=sys.stderr)


@contextlib.contextmanager
def record(
    run: str | os.PathLike[str],
    *,
    steps: str | None = None,
    level: Literal["full", "light"] = "full",
    ranks: str | Iterable[int] | None = None,
    last: int | None = None,
    deterministic: bool = False,
    dump: str | Iterable[str] = (),
    dump_limit: int | None = None,
) -> Iterator[None]:
    """Record the block into the folder `run`, as `firstdiff record` does a command. Its steps count from 0.

    In a distributed job every rank enters the block, after `init_process_group`.
    """
    from . import bindings, sessions

    if sessions.current is not None:
        raise Error(f"this process is already being recorded into {sessions.current.options.folder}; end that first")
    options = _make_options(os.fspath(run), steps, level, last, ranks)
    variables = _dump_variables(dump, dump_limit)
    try:
        bindings.load()
    except BuildError as error:
        raise Error(str(error)) from None
    _create_shared_run(os.fspath(run))
    with _environment(variables):
        session = _start(options, deterministic, joins_late=True)
    finished = False
    try:
        yield
        finished = True
    finally:
        session.close(finished)
        _warn_if_dump_stopped(session.options.folder)


def step() -> None:
    """End a training step, where no `torch.optim` optimizer does. It does nothing while nothing is recorded."""
    # Importing it would import torch.
    sessions = sys.modules.get(f"{__package__}.sessions")
    if sessions is not None and sessions.current is not None:
        sessions.current.safely(sessions.current.updates.end_declared_step)


def watch(name: str, tensor: Tensor) -> None:
    """Make a tensor a result, which `diff` pairs with the one of the same name and step in the other run.

    It does nothing while nothing is recorded, and inside code that `torch.compile` compiles.
    """
    torch = sys.modules.get("torch")
    if not (isinstance(name, str) and name and torch and isinstance(tensor, torch.Tensor)):
        raise Error(f"watch takes a name and a tensor, and was given {name!r} and a {type(tensor).__name__}")
    if torch.compiler.is_dynamo_compiling():
        return
    sessions = sys.modules.get(f"{__package__}.sessions")
    if sessions is not None and (session := sessions.recording) is not None:
        session.safely(session.results.mark_watched, name, tensor)
