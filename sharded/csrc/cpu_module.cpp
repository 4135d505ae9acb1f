// The Python binding. A function that takes tensors checks them. One that takes addresses trusts them: the Python
// side checks dtypes, sizes and strides.
#include <Python.h>

#include <cstring>
#include <new>

#include "arguments.h"
#include "collectives.h"
#include "dispatch.h"
#include "notes.h"
#include "pages.h"
#include "tensors.h"

namespace sharded {
namespace {

using namespace python;

const RowKernels* kernels = nullptr;

// Releases the GIL for as long as it lives, except to call `on_wait`.
class Unlocked : public Watchdog {
 public:
  explicit Unlocked(PyObject* on_wait = nullptr) : on_wait_(on_wait), state_(PyEval_SaveThread()) {}
  ~Unlocked() { PyEval_RestoreThread(state_); }

  void still_waiting(const std::vector<int>& late_peers, double seconds) override {
    PyEval_RestoreThread(state_);
    PyObject* late = PyErr_CheckSignals() ? nullptr : PyList_New(late_peers.size());
    for (size_t at = 0; late && at < late_peers.size(); ++at) {
      PyObject* peer = PyLong_FromLong(late_peers[at]);
      if (!peer || PyList_SetItem(late, at, peer)) Py_CLEAR(late);
    }
    PyObject* result = late ? PyObject_CallFunction(on_wait_, "Nd", late, seconds) : nullptr;
    const bool failed = !result;
    Py_XDECREF(result);
    state_ = PyEval_SaveThread();
    if (failed) throw PythonError{};
  }

 private:
  PyObject* on_wait_;
  PyThreadState* state_;
};

// Bytes that hold int64s: outer, length, item_bytes, and then each rank's span. Parsing a tuple would cost more.
int to_partition(PyObject* object, void* out) {
  char* data;
  Py_ssize_t size;
  if (PyBytes_AsStringAndSize(object, &data, &size)) return 0;
  int64_t sizes[3];
  std::memcpy(sizes, data, sizeof sizes);
  Partition& parts = *static_cast<Partition*>(out) = Partition{sizes[0], sizes[1], sizes[2], {}};
  parts.spans.resize((size - sizeof sizes) / sizeof(Span));
  if (!parts.spans.empty()) std::memcpy(parts.spans.data(), data + sizeof sizes, size - sizeof sizes);
  return 1;
}

// A list of (address, bytes).
int to_buffers(PyObject* object, void* out) {
  for (Py_ssize_t rank = 0; rank < PyList_Size(object); ++rank) {
    char* data;
    long long bytes;
    if (!PyArg_ParseTuple(PyList_GetItem(object, rank), "O&L", to_address, &data, &bytes)) return 0;
    static_cast<std::vector<Buffer>*>(out)->push_back({data, bytes});
  }
  return !PyErr_Occurred();
}

int to_intent(PyObject* object, void* out) {
  *static_cast<Intent*>(out) = PyLong_AsUnsignedLongLong(object);
  return !PyErr_Occurred();
}

// Returns None, or True if the ranks' intents differ.
template <class Collective>
PyObject* run_collective(PyObject* endpoint, Intent intent, const Collective& collective) {
  PyObject* on_wait = PyTuple_GetItem(endpoint, 3);  // after the memory's address, the rank and the group's size
  if (!on_wait) return nullptr;
  char* memory = static_cast<char*>(PyLong_AsVoidPtr(PyTuple_GetItem(endpoint, 0)));
  const int rank = PyLong_AsLong(PyTuple_GetItem(endpoint, 1)), size = PyLong_AsLong(PyTuple_GetItem(endpoint, 2));
  if (PyErr_Occurred()) return nullptr;
  try {
    Unlocked unlocked(on_wait);
    Channel channel(memory, rank, size, intent, unlocked);
    collective(channel);
  } catch (const Disagreement&) {
    Py_RETURN_TRUE;
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
  Py_RETURN_NONE;
}

PyObject* py_all_gather(PyObject*, PyObject* args) {
  PyObject* endpoint;
  Intent intent{};
  Partition parts;
  char *piece, *whole;
  if (!PyArg_ParseTuple(args, "OO&O&O&O&", &endpoint, to_intent, &intent, to_partition, &parts, to_address, &piece,
                        to_address, &whole)) return nullptr;
  return run_collective(endpoint, intent, [&](Channel& channel) { all_gather(channel, parts, piece, whole); });
}

PyObject* py_all_to_all(PyObject*, PyObject* args) {
  PyObject* endpoint;
  Intent intent{};
  std::vector<Buffer> outgoing, incoming;
  long long longest;
  if (!PyArg_ParseTuple(args, "OO&O&O&L", &endpoint, to_intent, &intent, to_buffers, &outgoing, to_buffers, &incoming,
                        &longest)) return nullptr;
  return run_collective(endpoint, intent, [&](Channel& channel) { all_to_all(channel, outgoing, incoming, longest); });
}

PyObject* py_reduce(PyObject*, PyObject* args) {
  PyObject* endpoint;
  Intent intent{};
  Partition parts;
  char *whole, *piece;
  int dtype;
  if (!PyArg_ParseTuple(args, "OO&O&iO&O&", &endpoint, to_intent, &intent, to_partition, &parts, &dtype, to_address, &whole,
                        to_address, &piece)) return nullptr;
  return run_collective(endpoint, intent, [&](Channel& channel) {
    reduce(channel, parts, *kernels, DType(dtype), whole, piece, nullptr);
  });
}

// Takes tensors. Returns False, before any step, unless all are dense and fit the partition, whose items are rows.
PyObject* py_reduce_norm(PyObject*, PyObject* args) try {
  PyObject *endpoint, *partial, *residual, *weight, *bias, *total, *normed;
  Intent intent{};
  Partition parts;
  FusedNorm fused{};
  int centered, gather;
  if (!PyArg_ParseTuple(args, "OO&O&OOOOOOpdfpi", &endpoint, to_intent, &intent, to_partition, &parts, &partial, &residual,
                        &weight, &bias, &total, &normed, &centered, &fused.norm.eps, &fused.norm.weight_offset, &gather,
                        &fused.threads)) return nullptr;
  const auto x = dense(partial);
  if (!x || x->dtype == kInt8 || total == Py_None || normed == Py_None) Py_RETURN_FALSE;
  const int64_t hidden = parts.item_bytes / element_bytes(x->dtype);
  const Span mine = parts.spans.empty() ? Span{0, parts.length} : parts.spans[PyLong_AsLong(PyTuple_GetItem(endpoint, 1))];
  const int64_t whole_count = parts.outer * parts.length * hidden, own_count = parts.outer * (mine.stop - mine.start) * hidden;
  const auto residuals = address_of(residual, x->dtype, own_count), totals = address_of(total, x->dtype, own_count);
  const auto weights = address_of(weight, x->dtype, hidden), biases = address_of(bias, x->dtype, hidden);
  const auto out = address_of(normed, x->dtype, gather ? whole_count : own_count);
  if (x->count != whole_count || !hidden || !residuals || !totals || !weights || !biases || !out) Py_RETURN_FALSE;
  fused.norm.centered = centered, fused.norm.hidden = hidden, fused.norm.weight = *weights, fused.norm.bias = *biases;
  fused.residual = *residuals, fused.out = *out, fused.gather = gather;
  return run_collective(endpoint, intent, [&](Channel& channel) {
    reduce(channel, parts, *kernels, x->dtype, x->data, *totals, &fused);
  });
} catch (const PythonError&) {
  return nullptr;
}

PyObject* py_add_norm(PyObject*, PyObject* args) {
  Norm norm;
  char *x, *residual, *total, *out;
  int dtype, threads;
  long long rows;
  if (!PyArg_ParseTuple(args, "iO&LO&O&O&O&i", &dtype, to_norm, &norm, &rows, to_address, &x, to_address, &residual,
                        to_address, &total, to_address, &out, &threads)) return nullptr;
  {
    Unlocked unlocked;
    const int64_t bytes = rows * norm.hidden * element_bytes(DType(dtype));
    prefer_huge_pages(out, bytes);
    if (residual) prefer_huge_pages(total, bytes);
    for_each_row(rows, norm.hidden, threads, [&](int64_t row) {
      const int64_t at = row * norm.hidden * element_bytes(DType(dtype));
      kernels->norm(DType(dtype), norm, x + at, residual ? residual + at : nullptr, residual ? total + at : nullptr, out + at);
    });
  }
  Py_RETURN_NONE;
}

PyObject* py_norm_backward(PyObject*, PyObject* args) {
  NormBackward job;
  int dtype, threads;
  if (!PyArg_ParseTuple(args, "iO&i", &dtype, to_norm_backward, &job, &threads)) return nullptr;
  {
    Unlocked unlocked;
    prefer_huge_pages(job.of_input, job.rows * job.norm.hidden * element_bytes(DType(dtype)));
    for_each_row(job.runs(), job.rows_in_run * job.norm.hidden, threads,
                 [&](int64_t run) { kernels->norm_backward(DType(dtype), job, run); });
  }
  Py_RETURN_NONE;
}

// Returns None for operands that the kernel doesn't take. With a scale, there is one weight, and it is int8.
PyObject* py_linear(PyObject*, PyObject* args) try {
  PyObject *input, *weights, *bias, *scale;
  int max_tokens, threads;
  if (!PyArg_ParseTuple(args, "OO!OOii", &input, &PyTuple_Type, &weights, &bias, &scale, &max_tokens, &threads)) return nullptr;
  const auto x = dense(input);
  if (!x || x->dtype == kInt8 || !x->ndim || !x->count) Py_RETURN_NONE;
  const int64_t in_features = x->shape[x->ndim - 1], tokens = x->count / in_features, item_bytes = element_bytes(x->dtype);
  if (tokens > max_tokens) Py_RETURN_NONE;

  std::vector<Linear> products;
  int64_t out_features = 0;
  for (Py_ssize_t index = 0; index < PyTuple_Size(weights); ++index) {
    const auto weight = dense(PyTuple_GetItem(weights, index));
    if (!weight || weight->dtype != (scale == Py_None ? x->dtype : kInt8)) Py_RETURN_NONE;
    if (weight->ndim != 2 || weight->shape[1] != in_features) Py_RETURN_NONE;
    const int64_t rows = weight->shape[0];
    out_features += rows;
    if (index && weight->data == products.back().weight + products.back().out_features * in_features * item_bytes) {
      products.back().out_features += rows;  // it follows the last one in memory
    } else {
      products.push_back({tokens, in_features, rows, x->data, weight->data});
    }
  }
  const auto biases = address_of(bias, x->dtype, out_features), scales = address_of(scale, kFloat32, out_features);
  if (!biases || !scales || (scale != Py_None && PyTuple_Size(weights) != 1)) Py_RETURN_NONE;
  Ref result = call(torch.new_empty, input, shape_with_last(*x, out_features));
  const auto out = address_of(result, x->dtype, tokens * out_features);
  if (!out) Py_RETURN_NONE;

  Unlocked unlocked;
  int64_t done = 0;
  for (Linear& op : products) {
    op.bias = *biases ? *biases + done * item_bytes : nullptr;
    op.out = *out + done * item_bytes, op.out_stride = out_features, op.scale = *scales;
    for_each_row(op.stream_length(), kStreams * in_features, threads, [&](int64_t first) { kernels->linear(x->dtype, op, first); });
    done += op.out_features;
  }
  return result.release();
} catch (const PythonError&) {
  return nullptr;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

PyObject* py_instruction_set(PyObject*, PyObject*) { return PyUnicode_FromString(kernels->name); }

PyObject* py_use_portable(PyObject*, PyObject* portable) {
  kernels = portable == Py_True || !avx2_kernels() ? portable_kernels() : avx2_kernels();
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"add_norm", py_add_norm, METH_VARARGS, "add_norm(dtype, norm, rows, x, residual, total, out, threads)"},
    {"norm_backward", py_norm_backward, METH_VARARGS, "norm_backward(dtype, job, threads)"},
    {"linear", py_linear, METH_VARARGS, "linear(x, weights, bias, scale, max_tokens, threads)"},
    {"all_gather", py_all_gather, METH_VARARGS, "all_gather(endpoint, intent, partition, piece, whole)"},
    {"all_to_all", py_all_to_all, METH_VARARGS, "all_to_all(endpoint, intent, outgoing, incoming, longest)"},
    {"reduce", py_reduce, METH_VARARGS, "reduce(endpoint, intent, partition, dtype, whole, piece)"},
    {"reduce_norm", py_reduce_norm, METH_VARARGS,
     "reduce_norm(endpoint, intent, partition, partial, residual, weight, bias, total, normed, centered, eps, weight_offset, gather, threads)"},
    {"instruction_set", py_instruction_set, METH_NOARGS, "The name of the kernels in use."},
    {"use_portable", py_use_portable, METH_O, "Lets tests run the portable kernels on any processor."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cpu", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

#ifdef _OPENMP
constexpr bool kThreaded = true;
#else
constexpr bool kThreaded = false;
#endif

}  // namespace
}  // namespace sharded

PyMODINIT_FUNC PyInit__cpu() {
  using namespace sharded;
  try {
    python::learn_torch();
  } catch (const python::PythonError&) {
    return nullptr;
  }
  kernels = avx2_kernels() ? avx2_kernels() : portable_kernels();
  PyObject* module = PyModule_Create(&definition);
  if (!module || add_dispatch(module) || add_notes(module) ||
      PyModule_AddIntConstant(module, "BOX_BYTES", kBoxBytes) ||
      PyModule_AddIntConstant(module, "RANK_BYTES", kRankBytes) || PyModule_AddIntConstant(module, "THREADED", kThreaded)) {
    Py_XDECREF(module);
    return nullptr;
  }
  return module;
}
