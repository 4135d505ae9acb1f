// Notes an op's plain arguments in its group's ledger, for the ranks to compare at their next collective.
#pragma once

#include <Python.h>

namespace sharded {

// Returns `entry(*args, **kwargs)`, or null with an exception set. It may throw PythonError too.
PyObject* note_and_call(PyObject* entry, PyObject* op, bool writes_first, PyObject* args, PyObject* kwargs);

// Adds `configure_notes`, `describe`, `note_one` and `sketch` to the module. Returns 0, or -1 with an exception set.
int add_notes(PyObject* module);

}  // namespace sharded
