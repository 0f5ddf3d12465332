"""Compares the frames that the hook reads, without the GIL, with those of the traceback module."""

import asyncio
import ctypes
import sys
import threading
import traceback


class Frame(ctypes.Structure):
    _fields_ = (("code", ctypes.c_void_p), ("position", ctypes.c_int), ("key", ctypes.c_uint64))


class Place(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char * 4096), ("function", ctypes.c_char * 256), ("line", ctypes.c_uint32))


library = ctypes.CDLL(sys.argv[1])
agreed = []


def compare(*_):
    frames, place, read = (Frame * 64)(), Place(), []
    count, expected = library.fd_python_frames(frames, len(frames)), traceback.extract_stack()
    for frame in frames[:count]:
        library.fd_python_describe(ctypes.byref(frame), ctypes.byref(place))
        read.append((place.file.decode(), place.function.decode(), place.line))
    assert read == [(frame.filename, frame.name, frame.lineno) for frame in reversed(expected)], read
    agreed.append(read)


def generator():
    yield compare()


async def coroutine():
    await asyncio.sleep(0)
    compare()


class Constructed:
    def __init__(self):
        compare()

    @property
    def attribute(self):
        return compare()


def größe_大きさ():
    compare()


# Often enough for the interpreter to specialise its calls.
for _ in range(25):
    list(generator())
    asyncio.run(coroutine())
    assert Constructed().attribute is None
    größe_大きさ()
    sorted([1], key=compare)
    exec(compile("\n\n[compare() for _ in 'x']", "<made 😀>", "exec"))
    thread = threading.Thread(target=compare)
    thread.start()
    thread.join()
print(len(agreed), "stacks agree")
