// Tells whether containers still hold the very objects that they once held, and tensors lie where they did, without
// running Python code.
#pragma once

#include <Python.h>

namespace sharded {

// Adds `same_contents` and `places_of` to the module. Returns 0, or -1 with an exception set.
int add_contents(PyObject* module);

}  // namespace sharded
