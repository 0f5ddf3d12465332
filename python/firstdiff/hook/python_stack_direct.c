/* Reads CPython's own frames, for the versions whose layout we know, where its headers are
 * installed. A thread's frames cannot change while it is inside an op, so this needs no GIL, and
 * cannot deadlock or change how the job's threads take turns. */
#define Py_BUILD_CORE 1
#include <Python.h>

#include <frameobject.h>
#if PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#endif

#include "python_stack.h"

/* A freed code object's address may be reused, but hardly with the same name, file and line. */
static fd_python_frame frame_at(PyCodeObject *code, int instruction) {
    const uint64_t parts[] = {(uintptr_t)code, (uintptr_t)code->co_filename,
                              (uintptr_t)code->co_name,
                              (uint64_t)code->co_firstlineno << 32 | (uint32_t)instruction};
    const uint64_t key = parts[0] * 0x9e3779b97f4a7c15U + parts[1] * 0xd6e8feb86659fd93U +
                         parts[2] * 0xbf58476d1ce4e5b9U + parts[3] * 0x94d049bb133111ebU;
    return (fd_python_frame){code, instruction, key};
}

int fd_python_frames(fd_python_frame *frames, int capacity) {
    PyThreadState *thread = PyGILState_GetThisThreadState();
    if (!thread) {
        return 0;
    }
    int count = 0;
#if PY_VERSION_HEX < 0x030B0000
    for (PyFrameObject *frame = thread->frame; frame && count < capacity; frame = frame->f_back) {
        frames[count++] = frame_at(frame->f_code, frame->f_lasti);
    }
#else
#if PY_VERSION_HEX < 0x030D0000
    _PyInterpreterFrame *frame = thread->cframe->current_frame;
#define CODE_OF(frame) ((frame)->f_code)
#else
    _PyInterpreterFrame *frame = thread->current_frame;
#define CODE_OF(frame) _PyFrame_GetCode(frame)
#endif
    for (; frame && count < capacity; frame = frame->previous) {
        if (!_PyFrame_IsIncomplete(frame)) {
            frames[count++] = frame_at(CODE_OF(frame), _PyInterpreterFrame_LASTI(frame));
        }
    }
#endif
    return count;
}

/* PyUnicode_AsUTF8 would allocate, which needs the GIL. */
static void copy_as_utf8(PyObject *string, char *out, size_t capacity) {
    size_t used = 0;
    for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(string) && used + 5 < capacity; i++) {
        const Py_UCS4 point = PyUnicode_READ_CHAR(string, i);
        const int is_escaped_byte = point >= 0xdc80 && point <= 0xdcff;
        if (point < 0x80 || is_escaped_byte) {
            out[used++] = (char)(point & 0xff);
            continue;
        }
        int following = 1 + (point >= 0x800) + (point >= 0x10000);
        out[used++] = (char)((0xff80U >> following & 0xff) | point >> (6 * following));
        while (following--) {
            out[used++] = (char)(0x80 | (point >> (6 * following) & 0x3f));
        }
    }
    out[used] = '\0';
}

void fd_python_describe(const fd_python_frame *frame, fd_python_place *place) {
    PyCodeObject *code = frame->code;
    copy_as_utf8(code->co_filename, place->file, sizeof place->file);
    copy_as_utf8(code->co_name, place->function, sizeof place->function);
    const int line = PyCode_Addr2Line(code, frame->position * (int)sizeof(_Py_CODEUNIT));
    place->line = line > 0 ? (uint32_t)line : 0;
}
