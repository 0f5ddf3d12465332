"""The functions of hook/exports.cpp, and the numbers of firstdiff/record.h that they take."""

import ctypes
import enum
import functools
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from .. import _library
from .build import BuildError, build_hook


class Kind(enum.IntEnum):
    ALLOCATE = 2
    ENTRY = 3


class Phase(enum.IntEnum):
    DATA = 1
    BACKWARD = 3
    OPTIMIZER = 4


class Role(enum.IntEnum):
    LOSS = 1
    GRADIENT = 2
    PARAMETER = 3
    BUFFER = 4
    OPTIMIZER_STATE = 5
    MODULE_OUTPUT = 6
    MODEL_OUTPUT = 7
    LEAF_GRADIENT = 8
    INITIAL_PARAMETER = 9
    INITIAL_OPTIMIZER_STATE = 10
    MODEL_INPUT = 11
    FINAL_STATE = 13
    SAVED = 14
    WATCHED = 16


def encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


class Hook:
    """Every call does nothing while no recording is open."""

    def __init__(self, path: str) -> None:
        # Closing waits for other threads' callbacks, which may need the GIL. The rest keep it, as that is quicker.
        holding, releasing = ctypes.PyDLL(path), ctypes.CDLL(path)

        def bind(name: str, result: Any, *arguments: Any, library: ctypes.CDLL = holding) -> Any:
            function = getattr(library, f"fd_hook_{name}")
            function.restype, function.argtypes = result, arguments
            return function

        self.open = bind("open", c_int, c_char_p, c_char_p, c_bool, c_uint64, c_void_p)
        self.listen = bind("listen", None, c_bool, c_bool)
        self.start_thread = bind("start_thread", None)
        self.close = bind("close", c_int, c_bool, c_bool, c_void_p, library=releasing)
        self.fail = bind("fail", None, c_char_p)
        self.step = bind("step", c_int, c_void_p)
        self.string = bind("string", c_uint32, c_char_p)
        self.text = bind("text", c_uint32, c_char_p)
        self.fact = bind("fact", None, c_char_p, c_char_p)
        self.environment = bind("environment", None)
        self.source = bind("source", None, c_char_p, c_char_p)
        self.enter = bind("enter", c_size_t, c_int, c_uint64)
        self.begin_update = bind("begin_update", None)
        self.end_update = bind("end_update", None)
        self.enter_module = bind("enter_module", c_size_t, c_uint32, c_uint32)
        self.leave = bind("leave", None, c_size_t)
        self.mute = bind("mute", None, c_int)
        self.mark = bind("mark", None, c_int, c_void_p, c_size_t, c_bool)
        self.leave_module = bind("leave_module", c_bool, c_size_t, c_void_p)
        self.watch_builtin = bind("watch_builtin", c_bool, c_void_p, c_char_p)
        self.distrust = bind("distrust", None, c_int)
        self.stop_trusting = bind("stop_trusting", None)
        self.met_wrapped_leaf = bind("met_wrapped_leaf", c_bool)
        self.hyperparameters = bind("hyperparameters", None, c_uint32, c_uint32, c_void_p, c_size_t)
        self.reseeded = bind("reseeded", None, c_uint32, c_int, c_uint32)
        self.stack = bind("stack", c_uint32)
        self.ignore_thread = bind("ignore_thread", None)
        self.pin_attention = bind("pin_attention", c_bool)
        self.region = bind("region", None, c_uint32, c_bool)
        self.kernel_begin = bind("kernel_begin", c_bool, c_uint32, c_uint32, c_uint32, c_void_p, c_size_t)
        self.kernel_end = bind("kernel_end", None, c_void_p, c_size_t, c_bool)
        self.new_tensor = bind("new_tensor", None, c_int, c_uint32, c_void_p)
        self.enter_graph = bind("enter_graph", c_size_t, c_bool)
        self.origin = bind("origin", None, c_char_p, c_uint32, c_uint32, c_char_p, c_char_p, c_uint32)
        self.begin_capture = bind("begin_capture", None)
        self.end_capture = bind("end_capture", c_void_p)
        self.free_graph = bind("free_graph", None, c_void_p)
        self.replay_begin = bind("replay_begin", c_bool, c_void_p)
        self.event_happened = bind("event_happened", None, c_void_p)
        self.stream_finished = bind("stream_finished", None, c_uint32, c_void_p)
        self.lost = bind("lost", c_uint64, c_void_p)
        self.will_launch = bind("will_launch", None)
        self.launched = bind("launched", c_uint64)
        self.will_wait = bind("will_wait", None, c_uint64)
        self.waited = bind("waited", None, c_uint64)
        self.arguments = bind("arguments", c_char_p)
        self.lose_wait = bind("lose_wait", None, c_uint64)


@functools.cache
def load() -> Hook:
    path = build_hook()
    try:
        _library.load()
        return Hook(str(path))
    except OSError as error:
        raise BuildError(
            f"cannot load the hook: {error}; remove {path}, and set CXX to a compiler that suits this PyTorch"
        ) from None
