// Prints the daemon's data file for the CPython whose headers this is compiled with.

#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>

#define MINOR PY_MINOR_VERSION
#include <internal/pycore_pystate.h>
#if MINOR >= 9
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#endif
#if MINOR >= 11
#include <internal/pycore_dict.h>
#include <internal/pycore_frame.h>
#endif
#if MINOR >= 14
#include <internal/pycore_interpframe.h>
#endif

#if MINOR <= 10
typedef PyFrameObject Frame;
// These versions install no header for a dictionary's keys.
typedef struct {
  Py_ssize_t references, dk_size;
  void *lookup;
  Py_ssize_t usable, dk_nentries;
  char dk_indices[];
} Keys;
#else
typedef _PyInterpreterFrame Frame;
typedef PyDictKeysObject Keys;
#endif

#define VALUE(name, value) printf("%s = %zu\n", #name, (size_t)(value))
#define OFFSET(name, type, field) VALUE(name, offsetof(type, field))
#define ABSENT(name) VALUE(name, 0)
#define PUBLISHED(name, field) OFFSET(name, _Py_DebugOffsets, field)

static void runtime(void) {
  OFFSET(runtime_interpreters, _PyRuntimeState, interpreters.head);
#if MINOR <= 10
  OFFSET(interpreter_threads, PyInterpreterState, tstate_head);
#else
  OFFSET(interpreter_threads, PyInterpreterState, threads.head);
#endif
#if MINOR <= 11
  OFFSET(interpreter_modules, PyInterpreterState, modules);
#else
  OFFSET(interpreter_modules, PyInterpreterState, imports.modules);
#endif
#if MINOR == 8
  OFFSET(runtime_gc, _PyRuntimeState, gc);
  ABSENT(interpreter_gc);
#else
  ABSENT(runtime_gc);
  OFFSET(interpreter_gc, PyInterpreterState, gc);
#endif
  typedef struct _gc_runtime_state Gc;
  OFFSET(gc_collecting, Gc, collecting);
  _Static_assert(offsetof(Gc, collecting) - offsetof(Gc, generation_stats) == 72, "gc statistics");
#if MINOR <= 12
  OFFSET(gc_youngest, Gc, generations);
  OFFSET(gc_youngest_pointer, Gc, generation0);
#else
  ABSENT(gc_youngest);
  ABSENT(gc_youngest_pointer);
#endif
}

static void gil(void) {
#if MINOR <= 11
  OFFSET(runtime_gil, _PyRuntimeState, ceval.gil);
  ABSENT(interpreter_gil_pointer);
#else
  ABSENT(runtime_gil);
  OFFSET(interpreter_gil_pointer, PyInterpreterState, ceval.gil);
#endif
  typedef struct _gil_runtime_state Gil;
  OFFSET(gil_interval, Gil, interval);
  OFFSET(gil_holder, Gil, last_holder);
  OFFSET(gil_locked, Gil, locked);
  OFFSET(gil_switches, Gil, switch_number);
  OFFSET(gil_futexes, Gil, cond);
  _Static_assert(sizeof(Gil) - offsetof(Gil, cond) == 2 * (sizeof(pthread_cond_t) + sizeof(pthread_mutex_t)), "GIL");
}

static void thread(void) {
  OFFSET(thread_next, PyThreadState, next);
  OFFSET(thread_interpreter, PyThreadState, interp);
  OFFSET(thread_id, PyThreadState, thread_id);
#if MINOR <= 10
  OFFSET(thread_frame, PyThreadState, frame);
  ABSENT(thread_frames_end);
#elif MINOR <= 12
  OFFSET(thread_frame, PyThreadState, cframe);
  OFFSET(thread_frames_end, PyThreadState, datastack_top);
#else
  OFFSET(thread_frame, PyThreadState, current_frame);
  OFFSET(thread_frames_end, PyThreadState, datastack_top);
#endif
#if MINOR <= 11
  OFFSET(thread_exception, PyThreadState, curexc_type);
#else
  OFFSET(thread_exception, PyThreadState, current_exception);
#endif
#if MINOR == 11 || MINOR == 12
  VALUE(has_cframe, 1);
  OFFSET(cframe_frame, _PyCFrame, current_frame);
#else
  VALUE(has_cframe, 0);
  ABSENT(cframe_frame);
#endif
}

static void frame(void) {
#if MINOR <= 10
  OFFSET(frame_previous, Frame, f_back);
  OFFSET(frame_locals, Frame, f_localsplus);
  OFFSET(frame_instruction, Frame, f_lasti);
  ABSENT(frame_marker);
#else
  OFFSET(frame_previous, Frame, previous);
  OFFSET(frame_locals, Frame, localsplus);
#if MINOR <= 12
  OFFSET(frame_instruction, Frame, prev_instr);
#else
  OFFSET(frame_instruction, Frame, instr_ptr);
#endif
#if MINOR == 11
  OFFSET(frame_marker, Frame, is_entry);
#else
  OFFSET(frame_marker, Frame, owner);
#endif
#endif
#if MINOR <= 12
  OFFSET(frame_code, Frame, f_code);
#else
  OFFSET(frame_code, Frame, f_executable);
#endif
#if MINOR <= 11
  ABSENT(first_shim_owner);
#elif MINOR <= 13
  VALUE(first_shim_owner, FRAME_OWNED_BY_CSTACK);
#else
  VALUE(first_shim_owner, FRAME_OWNED_BY_INTERPRETER);
#endif
}

static void code(void) {
  OFFSET(code_name, PyCodeObject, co_name);
  OFFSET(code_file, PyCodeObject, co_filename);
  OFFSET(code_first_line, PyCodeObject, co_firstlineno);
  OFFSET(code_flags, PyCodeObject, co_flags);
  OFFSET(code_constants, PyCodeObject, co_consts);
#if MINOR <= 9
  OFFSET(code_lines, PyCodeObject, co_lnotab);
#else
  OFFSET(code_lines, PyCodeObject, co_linetable);
#endif
#if MINOR <= 10
  OFFSET(code_spare_frame, PyCodeObject, co_zombieframe);
  OFFSET(code_full_name, PyCodeObject, co_name);
  ABSENT(code_bytecode);
  ABSENT(code_first_traceable);
  ABSENT(code_locals);
  ABSENT(code_stack_size);
#else
  ABSENT(code_spare_frame);
  OFFSET(code_full_name, PyCodeObject, co_qualname);
  OFFSET(code_bytecode, PyCodeObject, co_code_adaptive);
  OFFSET(code_first_traceable, PyCodeObject, _co_firsttraceable);
  OFFSET(code_locals, PyCodeObject, co_nlocalsplus);
  OFFSET(code_stack_size, PyCodeObject, co_stacksize);
#endif
#if MINOR >= 14 && defined(Py_GIL_DISABLED)
  OFFSET(code_thread_bytecodes, PyCodeObject, co_tlbc);
#else
  ABSENT(code_thread_bytecodes);
#endif
}

static void objects(void) {
  VALUE(object_head, sizeof(PyObject));
  OFFSET(object_type, PyObject, ob_type);
  OFFSET(object_size, PyVarObject, ob_size);
  OFFSET(type_name, PyTypeObject, tp_name);
  OFFSET(type_flags, PyTypeObject, tp_flags);
  OFFSET(type_dict, PyTypeObject, tp_dict);
  OFFSET(type_dict_offset, PyTypeObject, tp_dictoffset);
  OFFSET(type_mro, PyTypeObject, tp_mro);
  OFFSET(function_code, PyFunctionObject, func_code);
  OFFSET(function_closure, PyFunctionObject, func_closure);
  OFFSET(tuple_items, PyTupleObject, ob_item);
  OFFSET(bytes_data, PyBytesObject, ob_sval);

  OFFSET(string_length, PyASCIIObject, length);
  OFFSET(string_hash, PyASCIIObject, hash);
  OFFSET(string_state, PyASCIIObject, state);
  PyASCIIObject string = {.state.kind = 1};
  unsigned state;
  memcpy(&state, &string.state, sizeof state);
  VALUE(string_kind_bit, __builtin_ctz(state));
  VALUE(string_ascii_data, sizeof(PyASCIIObject));
  VALUE(string_wide_data, sizeof(PyCompactUnicodeObject));

  OFFSET(dict_used, PyDictObject, ma_used);
  OFFSET(dict_keys, PyDictObject, ma_keys);
  OFFSET(dict_values, PyDictObject, ma_values);
  OFFSET(keys_count, Keys, dk_nentries);
  OFFSET(keys_indices, Keys, dk_indices);
#if MINOR <= 10
  OFFSET(keys_size, Keys, dk_size);
  ABSENT(keys_kind);
#else
  OFFSET(keys_size, Keys, dk_log2_index_bytes);
  OFFSET(keys_kind, Keys, dk_kind);
#endif
}

static void exceptions(void) {
  OFFSET(thread_handled, PyThreadState, exc_info);
  OFFSET(handled_value, _PyErr_StackItem, exc_value);
  OFFSET(exception_args, PyBaseExceptionObject, args);
  OFFSET(exception_traceback, PyBaseExceptionObject, traceback);
  OFFSET(traceback_next, PyTracebackObject, tb_next);
  OFFSET(traceback_frame, PyTracebackObject, tb_frame);
  OFFSET(traceback_position, PyTracebackObject, tb_lasti);
#if MINOR <= 10
  ABSENT(frame_object_frame);
#else
  OFFSET(frame_object_frame, PyFrameObject, f_frame);
#endif
}

#if MINOR >= 13
static void published(void) {
  puts("\n# Where _PyRuntime holds the running build's own value, which wins.\n[published]");
  PUBLISHED(runtime_interpreters, runtime_state.interpreters_head);
  PUBLISHED(interpreter_threads, interpreter_state.threads_head);
  PUBLISHED(interpreter_modules, interpreter_state.imports_modules);
  PUBLISHED(interpreter_gc, interpreter_state.gc);
  PUBLISHED(interpreter_gil_pointer, interpreter_state.ceval_gil);
  PUBLISHED(gc_collecting, gc.collecting);
  PUBLISHED(thread_next, thread_state.next);
  PUBLISHED(thread_interpreter, thread_state.interp);
  PUBLISHED(thread_id, thread_state.thread_id);
  PUBLISHED(thread_frame, thread_state.current_frame);
  PUBLISHED(frame_previous, interpreter_frame.previous);
  PUBLISHED(frame_code, interpreter_frame.executable);
  PUBLISHED(frame_instruction, interpreter_frame.instr_ptr);
  PUBLISHED(frame_marker, interpreter_frame.owner);
  PUBLISHED(frame_locals, interpreter_frame.localsplus);
  PUBLISHED(code_bytecode, code_object.co_code_adaptive);
}
#endif

int main(void) {
  puts("# Generated by `cargo xtask codegen` from xtask/python_layout.c. 0 can mean no such field.");
  puts("\n[offsets]");
  runtime();
  gil();
  thread();
  frame();
  code();
  objects();
  exceptions();
#if MINOR >= 13
  published();
#endif
}
