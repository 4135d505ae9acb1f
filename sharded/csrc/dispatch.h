// The native path of an op whose step is cached.
#pragma once

#include <Python.h>

namespace sharded {

// Adds `FastEntry` and `configure_dispatch` to the module. Returns 0, or -1 with an exception set.
int add_dispatch(PyObject* module);

}  // namespace sharded
