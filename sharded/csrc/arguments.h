// Converters for PyArg_ParseTuple's "O&", which both extensions use.
#pragma once

#include <Python.h>

#include "rows.h"

namespace sharded {

inline int to_address(PyObject* object, void* out) {
  *static_cast<void**>(out) = PyLong_AsVoidPtr(object);
  return !PyErr_Occurred();
}

inline int to_norm(PyObject* object, void* out) {
  int centered;
  long long hidden;
  Norm& norm = *static_cast<Norm*>(out);
  if (!PyArg_ParseTuple(object, "pLdO&O&f", &centered, &hidden, &norm.eps, to_address, &norm.weight, to_address, &norm.bias,
                        &norm.weight_offset)) return 0;
  norm.centered = centered;
  norm.hidden = hidden;
  return 1;
}

}  // namespace sharded
