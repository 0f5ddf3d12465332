/* Asks the interpreter for its frames, under the GIL. It is slower than reading them directly, but
 * works with any CPython 3.10 or later, and without its headers: hence the declarations. */
#include <stdio.h>

#include "python_stack.h"

void *PyGILState_GetThisThreadState(void);
int PyGILState_Ensure(void);
void PyGILState_Release(int state);
void *PyThreadState_GetFrame(void *thread);
void *PyFrame_GetBack(void *frame);
void *PyFrame_GetCode(void *frame);
int PyFrame_GetLineNumber(void *frame);
void *PyObject_GetAttrString(void *object, const char *name);
void *PyUnicode_EncodeFSDefault(void *string);
char *PyBytes_AsString(void *bytes);
void PyErr_Fetch(void **type, void **value, void **traceback);
void PyErr_Restore(void *type, void *value, void *traceback);
void Py_IncRef(void *object);
void Py_DecRef(void *object);

/* An op may run while an exception is on its way up, and must leave it as it is. */
typedef struct visit {
    int gil;
    void *exception[3];
} visit;

static visit enter_python(void) {
    visit state = {.gil = PyGILState_Ensure()};
    PyErr_Fetch(&state.exception[0], &state.exception[1], &state.exception[2]);
    return state;
}

static void leave_python(const visit *state) {
    PyErr_Restore(state->exception[0], state->exception[1], state->exception[2]);
    PyGILState_Release(state->gil);
}

int fd_python_frames(fd_python_frame *frames, int capacity) {
    void *thread = PyGILState_GetThisThreadState();
    if (!thread) {
        return 0;
    }
    const visit state = enter_python();
    int count = 0;
    void *frame = PyThreadState_GetFrame(thread);
    while (frame && count < capacity) {
        void *code = PyFrame_GetCode(frame);
        const int line = PyFrame_GetLineNumber(frame);
        frames[count++] =
            (fd_python_frame){code, line, (uintptr_t)code * 0x9e3779b97f4a7c15U + (uint32_t)line};
        void *caller = PyFrame_GetBack(frame);
        Py_DecRef(code);
        Py_DecRef(frame);
        frame = caller;
    }
    Py_DecRef(frame);
    leave_python(&state);
    return count;
}

static void copy_attribute(void *code, const char *name, char *out, size_t capacity) {
    void *string = PyObject_GetAttrString(code, name);
    void *bytes = string ? PyUnicode_EncodeFSDefault(string) : NULL;
    snprintf(out, capacity, "%s", bytes ? PyBytes_AsString(bytes) : "?");
    Py_DecRef(bytes);
    Py_DecRef(string);
}

void fd_python_describe(const fd_python_frame *frame, fd_python_place *place) {
    const visit state = enter_python();
    /* Kept for good, so that its address stays a key of this code alone. */
    Py_IncRef(frame->code);
    copy_attribute(frame->code, "co_filename", place->file, sizeof place->file);
    copy_attribute(frame->code, "co_name", place->function, sizeof place->function);
    leave_python(&state);
    place->line = frame->position > 0 ? (uint32_t)frame->position : 0;
}
