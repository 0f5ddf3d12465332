"""Runs code that is not PyTorch's own once more, without the job noticing.

Such code can do anything, so it runs under two watchers. A dispatch mode stops it before a collective, a draw, or a
write to a tensor that is not its own. A profile function stops it before input or output, and saves the Python state
that each function can reach as it is entered. That state and the global generators are put back afterwards.
"""

import collections
import contextlib
import dis
import functools
import gc
import itertools
import os
import random
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._reproduce import flatten
from .bridge import Trait, Unchecked, traits_of

_DEEPEST = 3
_MOST_MEMBERS = 256
_LARGEST_ARRAY = 1 << 24
_TRUSTED = frozenset({"torch", "firstdiff", "numpy", "triton", "typing_extensions"})
_OUTPUT_FUNCTIONS = frozenset({"print", "open", "write", "writelines", "send", "sendall", "put", "system"})
_OUTPUT_MODULES = frozenset({"logging", "pathlib", "queue", "socket", "subprocess", "multiprocessing"})
_ABSENT = object()


def draws(op: Any, arguments: dict[str, Any]) -> bool:
    if any(isinstance(value, torch.Generator) for value in arguments.values()):
        return True
    has_no_dropout = arguments.get("dropout_p", arguments.get("dropout")) == 0
    return torch.Tag.nondeterministic_seeded in op.tags and not has_no_dropout


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class _OpWatcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.own: set[int] = set()
        self.dtypes: set[torch.dtype] = set()
        self.quantizes = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        schema, kwargs = op._schema, kwargs or {}
        given = {argument.name: argument.default_value for argument in schema.arguments}
        given.update(zip(given, args, strict=False), **kwargs)
        tensors = flatten(list(given.values()))
        if any(tensor.layout != torch.strided for tensor in tensors) or types:
            raise Unchecked("layout")
        if Trait.COMMUNICATES in traits_of(schema.name):
            raise Unchecked("collective")
        if draws(op, given):
            raise Unchecked("random")
        for argument in schema.arguments:
            is_written = (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_")
            if is_written and any(storage_of(tensor) not in self.own for tensor in flatten(given[argument.name])):
                raise Unchecked("side_effect")
        if op.namespace == "aten" or not tensors:
            result = op(*args, **kwargs)
        else:
            key = getattr(torch._C.DispatchKey, tensors[0].device.type.upper())
            with self:
                result = op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
        self._note(schema.name, tensors, flatten(result))
        return result

    def _note(self, name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        viewed = set() if name == "aten::lift_fresh" else set(map(storage_of, inputs))
        self.own |= set(map(storage_of, outputs)) - viewed
        traits = traits_of(name)
        self.quantizes |= Trait.QUANTIZES in traits
        for output in outputs:
            self.dtypes.add(output.dtype)
            is_coarse = output.dtype != torch.bool and (not output.is_floating_point() or output.itemsize == 1)
            self.quantizes |= Trait.CONVERTS in traits and is_coarse and any(x.is_floating_point() for x in inputs)
            if Trait.ALLOCATES in traits and output.is_floating_point():
                output.fill_(torch.nan)  # so that a result which is not all written shows it


@functools.cache
def _is_standard(file: str) -> bool:
    return file.startswith(("<frozen", sysconfig.get_path("stdlib"))) and f"-packages{os.sep}" not in file


def _package_of(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def _is_trusted(frame: FrameType) -> bool:
    return _package_of(frame.f_globals.get("__name__")) in _TRUSTED or _is_standard(frame.f_code.co_filename)


def _is_library(module: object) -> bool:
    return _package_of(module) in _TRUSTED or _package_of(module) in sys.stdlib_module_names


@functools.cache
def _rebinds_cells(code: CodeType) -> bool:
    return any(each.opname == "STORE_DEREF" and each.argval in code.co_freevars for each in dis.get_instructions(code))


class _SavedState:
    """Each entry of `_undo` puts one thing back, and returns whether it had changed."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], bool]] = []
        self._seen: dict[object, object] = {}

    def is_new(self, key: object, kept_alive: object) -> bool:
        is_new = key not in self._seen
        self._seen[key] = kept_alive
        return is_new

    def save_through(self, get: Callable[[], Any], put: Callable[[Any], object], as_key: Callable[[Any], Any]) -> None:
        before = get()

        def undo() -> bool:
            if has_changed := bool(as_key(get()) != as_key(before)):
                put(before)
            return has_changed

        self._undo.append(undo)

    def save_attribute(self, holder: Any, name: str, names: Sequence[str], depth: int) -> None:
        """`holder` is a dictionary of variables, a class, or a cell."""
        if not self.is_new((id(holder), name), holder):
            return

        def get() -> Any:
            return holder.get(name, _ABSENT) if isinstance(holder, dict) else getattr(holder, name, _ABSENT)

        def put(value: Any) -> None:
            if not isinstance(holder, dict):
                delattr(holder, name) if value is _ABSENT else setattr(holder, name, value)
            elif value is _ABSENT:
                del holder[name]
            else:
                holder[name] = value

        value = vars(holder).get(name, _ABSENT) if isinstance(holder, type) else get()
        if isinstance(holder, type) and hasattr(type(value), "__get__"):
            return
        self.save_through(get, put, id)
        if type(value) is itertools.count:
            # It cannot be wound back, so the code gets a copy.
            put(copy := itertools.count(*map(int, repr(value)[len("count(") : -1].split(","))))
            self.is_new(id(copy), copy)
        else:
            self.save(value, names, depth)

    def save(self, value: Any, names: Sequence[str], depth: int = 0) -> None:
        """`names` are those that the running function mentions, and so the attributes that it may set."""
        kind = type(value)
        if depth > _DEEPEST or issubclass(kind, (str, int, float, torch.Tensor)):
            return
        if self.is_new(id(value), value):
            self._save_contents(value)
        if issubclass(kind, (tuple, list, dict, collections.deque)):
            for member in list(itertools.islice(value.values() if issubclass(kind, dict) else value, _MOST_MEMBERS)):
                self.save(member, names, depth + 1)
        elif issubclass(kind, type):
            for name in () if _is_library(value.__module__) else names:
                self.save_attribute(value, name, names, depth + 1)
        elif isinstance(variables := getattr(value, "__dict__", None), dict):
            for name in () if issubclass(kind, ModuleType) and _is_library(variables.get("__name__")) else names:
                self.save_attribute(variables, name, names, depth + 1)
            self.save(kind, names, depth + 1)

    def _save_contents(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, dict):
            refill = functools.partial(_refill, value, functools.partial(_set_items, value))
            self.save_through(lambda: list(value.items()), refill, lambda items: [(key, id(x)) for key, x in items])
        elif issubclass(kind, (list, set, collections.deque)):
            refill = functools.partial(_refill, value, value.update if issubclass(kind, set) else value.extend)
            self.save_through(lambda: list(value), refill, lambda items: list(map(id, items)))
        elif kind is random.Random:
            self.save_through(value.getstate, value.setstate, tuple)
        elif kind is torch.Generator:
            self.save_through(value.get_state, value.set_state, torch.Tensor.tolist)
        elif _package_of(kind.__module__) == "numpy":
            self._save_numpy(value)
        elif hasattr(kind, "__next__"):
            raise Unchecked("side_effect")

    def _save_numpy(self, value: Any) -> None:
        if hasattr(value, "get_state"):
            self.save_through(value.get_state, value.set_state, lambda state: (state[1].tobytes(), state[2:]))
        elif bits := getattr(value, "bit_generator", None):
            self.save_through(lambda: bits.state, functools.partial(setattr, bits, "state"), repr)
        elif type(value).__name__ == "ndarray" and value.nbytes <= _LARGEST_ARRAY:
            self.save_through(value.copy, functools.partial(value.__setitem__, ...), type(value).tobytes)

    def save_frame(self, frame: FrameType) -> None:
        code, variables = frame.f_code, dict(frame.f_locals)
        if self.is_new(code, None):
            for name in code.co_names:
                self.save_attribute(frame.f_globals, name, code.co_names, 0)
            if _rebinds_cells(code) or any(type(variables.get(name)) is itertools.count for name in code.co_freevars):
                # A frame does not lead to its function's cells.
                for function in [each for each in gc.get_referrers(code) if type(each) is FunctionType]:
                    for cell in function.__closure__ or ():
                        with contextlib.suppress(ValueError):
                            self.save_attribute(cell, "cell_contents", code.co_names, 0)
                variables = dict(frame.f_locals)
        # A comprehension's hidden argument is an iterator that its caller has just made.
        for value in (value for name, value in variables.items() if name.isidentifier()):
            self.save(value, code.co_names)

    def restore(self) -> bool:
        changes = [undo() for undo in reversed(self._undo)]
        self._undo.clear()
        return any(changes)


def _set_items(mapping: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    for key, value in items:
        mapping[key] = value


def _refill(container: Any, add: Callable[[Any], object], items: list[Any]) -> None:
    container.clear()
    add(items)


class Isolation:
    """A context in which `run` may be called many times. State carries over from one call to the next."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        if sys.getprofile() is not None:
            raise Unchecked("profiler")
        self.ops = _OpWatcher()
        self.keeps_state = False
        self._state = _SavedState()
        self._generators = [torch.default_generator, random.random.__self__]  # type: ignore[attr-defined]
        self._generators += [torch.cuda.default_generators[tensor.get_device()] for tensor in tensors if tensor.is_cuda]
        if numpy_random := sys.modules.get("numpy.random"):
            self._generators.append(numpy_random.mtrand._rand)

    def __enter__(self) -> "Isolation":
        for generator in self._generators:
            self._state.save(generator, ())
        return self

    def __exit__(self, *_: object) -> None:
        self.keeps_state = self._state.restore()

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and not _is_trusted(frame):
            self._state.save_frame(frame)
        elif event == "call" and frame.f_back and not _is_trusted(frame.f_back):
            if _package_of(frame.f_globals.get("__name__")) in _OUTPUT_MODULES:
                raise Unchecked("side_effect")
        elif event == "c_call" and argument.__name__ in _OUTPUT_FUNCTIONS and not _is_trusted(frame):
            raise Unchecked("side_effect")

    @contextlib.contextmanager
    def running(self, own: Sequence[torch.Tensor], watches_ops: bool = True) -> Iterator[None]:
        """It may write to `own`. A dispatch mode changes rounding, so runs whose bits count go without it."""
        self.ops.own = set(map(storage_of, own))
        with torch.no_grad(), self.ops if watches_ops else contextlib.nullcontext():
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(None)
