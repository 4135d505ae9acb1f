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

// (norm, rows, rows_in_run, total, of_normed, of_total, of_input, of_weight, of_bias)
inline int to_norm_backward(PyObject* object, void* out) {
  NormBackward& job = *static_cast<NormBackward*>(out);
  long long rows, rows_in_run;
  if (!PyArg_ParseTuple(object, "O&LLO&O&O&O&O&O&", to_norm, &job.norm, &rows, &rows_in_run, to_address, &job.total, to_address,
                        &job.of_normed, to_address, &job.of_total, to_address, &job.of_input, to_address, &job.of_weight,
                        to_address, &job.of_bias)) return 0;
  job.rows = rows, job.rows_in_run = rows_in_run;
  return 1;
}

}  // namespace sharded
