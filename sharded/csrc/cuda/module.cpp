// The Python binding. It takes addresses and trusts them: kernels/cuda.py checks dtypes, devices and strides.
#include "../arguments.h"
#include "norm.h"

namespace sharded::cuda {
namespace {

int to_shares(PyObject* shares, void* out) {
  Job& job = *static_cast<Job*>(out);
  const Py_ssize_t parts = PyTuple_Size(shares);
  if (parts > kMaxParts) PyErr_SetString(PyExc_ValueError, "a row has more than MAX_PARTS parts");
  if (PyErr_Occurred()) return 0;
  job.parts = parts;
  for (int part = 0; part < parts; ++part) job.shares[part] = PyFloat_AsDouble(PyTuple_GetItem(shares, part));
  return !PyErr_Occurred();
}

template <class AnyJob>
PyObject* launched(int dtype, const AnyJob& job, void* stream) {
  PyThreadState* state = PyEval_SaveThread();  // a launch blocks while the stream's queue is full
  const cudaError_t error = launch(DType(dtype), job, static_cast<cudaStream_t>(stream));
  PyEval_RestoreThread(state);
  if (error) return PyErr_Format(PyExc_RuntimeError, "the norm kernel did not launch: %s", cudaGetErrorString(error));
  Py_RETURN_NONE;
}

PyObject* py_launch(PyObject*, PyObject* args) {
  Job job{};
  int stage, dtype;
  long long rows, x_stride, residual_stride;
  void *stream, *x, *residual, *total, *out, *statistics;
  if (!PyArg_ParseTuple(args, "O&iiO&LO&LO&LO&O&O&O&", to_address, &stream, &stage, &dtype, to_norm, &job.norm, &rows,
                        to_address, &x, &x_stride, to_address, &residual, &residual_stride, to_address, &total,
                        to_address, &out, to_address, &statistics, to_shares, &job)) return nullptr;
  job.stage = Stage(stage), job.rows = rows, job.x_stride = x_stride, job.residual_stride = residual_stride;
  job.x = static_cast<char*>(x), job.residual = static_cast<char*>(residual);
  job.total = static_cast<char*>(total), job.out = static_cast<char*>(out), job.statistics = static_cast<float*>(statistics);
  return launched(dtype, job, stream);
}

PyObject* py_norm_backward(PyObject*, PyObject* args) {
  NormBackward job;
  int dtype;
  void* stream;
  if (!PyArg_ParseTuple(args, "O&iO&", to_address, &stream, &dtype, to_norm_backward, &job)) return nullptr;
  return launched(dtype, job, stream);
}

PyMethodDef methods[] = {
    {"launch", py_launch, METH_VARARGS,
     "launch(stream, stage, dtype, norm, rows, x, x_stride, residual, residual_stride, total, out, statistics, shares)"},
    {"norm_backward", py_norm_backward, METH_VARARGS, "norm_backward(stream, dtype, job)"},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cuda", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace sharded::cuda

// Makes no CUDA call, so that importing works without a driver and creates no context.
PyMODINIT_FUNC PyInit__cuda() {
  PyObject* module = PyModule_Create(&sharded::cuda::definition);
  if (!module || PyModule_AddIntConstant(module, "MAX_PARTS", sharded::cuda::kMaxParts) ||
      PyModule_AddIntConstant(module, "RUNTIME_VERSION", CUDART_VERSION)) {
    Py_XDECREF(module);
    return nullptr;
  }
  return module;
}
