// The Python binding. A function that takes tensors checks them. One that takes addresses trusts them: the Python
// side checks dtypes, sizes and strides.
#include <Python.h>

#include <cstring>
#include <new>

#include "arguments.h"
#include "calls.h"
#include "collectives.h"
#include "contents.h"
#include "dispatch.h"
#include "notes.h"
#include "pages.h"
#include "products.h"
#include "views.h"

namespace sharded {
namespace {

using namespace python;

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

// A rank's place in its group.
struct Endpoint {
  char* memory;
  int rank, size;
  PyObject* on_wait;
};

// A tuple of those four.
int to_endpoint(PyObject* object, void* out) {
  PyObject* on_wait = PyTuple_GetItem(object, 3);
  if (!on_wait) return 0;
  char* memory = static_cast<char*>(PyLong_AsVoidPtr(PyTuple_GetItem(object, 0)));
  const int rank = PyLong_AsLong(PyTuple_GetItem(object, 1)), size = PyLong_AsLong(PyTuple_GetItem(object, 2));
  *static_cast<Endpoint*>(out) = {memory, rank, size, on_wait};
  return !PyErr_Occurred();
}

// Runs `body(watchdog)` without the GIL. Returns None, or True if the ranks' intents differ.
template <class Body>
PyObject* run_unlocked(const Endpoint& endpoint, const Body& body) try {
  {
    Unlocked unlocked(endpoint.on_wait);
    body(unlocked);
  }
  Py_RETURN_NONE;
} catch (const Disagreement&) {
  Py_RETURN_TRUE;
}

template <class Collective>
auto on_channel(const Endpoint& endpoint, Intent intent, Collective collective) {
  return [=, collective = std::move(collective)](Watchdog& watchdog) {
    Channel channel(endpoint.memory, endpoint.rank, endpoint.size, intent, watchdog);
    collective(channel);
  };
}

template <class Collective>
PyObject* run_collective(const Endpoint& endpoint, Intent intent, Collective collective) {
  return run_unlocked(endpoint, on_channel(endpoint, intent, std::move(collective)));
}

PyObject* py_all_gather(PyObject* args) {
  Endpoint endpoint;
  Intent intent{};
  Partition parts;
  char *piece, *whole;
  if (!PyArg_ParseTuple(args, "O&O&O&O&O&", to_endpoint, &endpoint, to_intent, &intent, to_partition, &parts, to_address, &piece,
                        to_address, &whole)) return nullptr;
  return run_collective(endpoint, intent, [&](Channel& channel) { all_gather(channel, parts, piece, whole); });
}

PyObject* py_all_to_all(PyObject* args) {
  Endpoint endpoint;
  Intent intent{};
  std::vector<Buffer> outgoing, incoming;
  long long longest;
  if (!PyArg_ParseTuple(args, "O&O&O&O&L", to_endpoint, &endpoint, to_intent, &intent, to_buffers, &outgoing, to_buffers, &incoming,
                        &longest)) return nullptr;
  return run_collective(endpoint, intent, [&](Channel& channel) { all_to_all(channel, outgoing, incoming, longest); });
}

PyObject* py_reduce(PyObject* args) {
  Endpoint endpoint;
  Intent intent{};
  Partition parts;
  char *whole, *piece;
  int dtype;
  if (!PyArg_ParseTuple(args, "O&O&O&iO&O&", to_endpoint, &endpoint, to_intent, &intent, to_partition, &parts, &dtype, to_address, &whole,
                        to_address, &piece)) return nullptr;
  return run_collective(endpoint, intent, [&](Channel& channel) {
    reduce(channel, parts, *kernels, DType(dtype), whole, piece, nullptr);
  });
}

PyObject* py_prepare_all_reduce(PyObject* args) {
  Endpoint endpoint;
  Intent intent{};
  Partition parts;
  PyObject *tensor, *total;
  int dtype;
  if (!PyArg_ParseTuple(args, "O&O&O&iOO", to_endpoint, &endpoint, to_intent, &intent, to_partition, &parts, &dtype, &tensor,
                        &total)) return nullptr;
  const auto x = view_of(tensor), out = view_of(total);
  for (const auto& each : {x, out}) {
    if (!each || !each->is_contiguous() || each->extent().bytes != parts.outer * parts.length * parts.item_bytes) Py_RETURN_NONE;
  }
  if (out->extent().overlaps(x->extent())) Py_RETURN_NONE;
  const auto collective = [parts, dtype, x = x->data, out = out->data](Channel& channel) {
    reduce(channel, parts, *kernels, DType(dtype), x, out, nullptr);
  };
  return new_call(on_channel(endpoint, intent, collective), endpoint.memory);
}

// Takes tensors. Returns False, before any step, unless all are dense and fit the partition, whose items are rows.
// With kPrepare, it returns the call and doesn't run it.
template <bool kPrepare>
PyObject* py_reduce_norm(PyObject* args) {
  Endpoint endpoint;
  PyObject *partial, *residual, *weight, *bias, *total, *normed;
  Intent intent{};
  Partition parts;
  FusedNorm fused{};
  int centered, gather;
  if (!PyArg_ParseTuple(args, "O&O&O&OOOOOOpdfpi", to_endpoint, &endpoint, to_intent, &intent, to_partition, &parts, &partial, &residual,
                        &weight, &bias, &total, &normed, &centered, &fused.norm.eps, &fused.norm.weight_offset, &gather,
                        &fused.threads)) return nullptr;
  const auto x = dense(partial);
  if (!x || total == Py_None || normed == Py_None) Py_RETURN_FALSE;
  const int64_t hidden = parts.item_bytes / element_bytes(x->dtype);
  const Span mine = parts.spans.empty() ? Span{0, parts.length} : parts.spans[endpoint.rank];
  const int64_t whole_count = parts.outer * parts.length * hidden, own_count = parts.outer * (mine.stop - mine.start) * hidden;
  const auto residuals = address_of(residual, x->dtype, own_count), totals = address_of(total, x->dtype, own_count);
  const auto weights = address_of(weight, x->dtype, hidden), biases = address_of(bias, x->dtype, hidden);
  const auto out = address_of(normed, x->dtype, gather ? whole_count : own_count);
  if (x->count != whole_count || !hidden || !residuals || !totals || !weights || !biases || !out) Py_RETURN_FALSE;
  fused.norm.centered = centered, fused.norm.hidden = hidden, fused.norm.weight = *weights, fused.norm.bias = *biases;
  fused.residual = *residuals, fused.out = *out, fused.gather = gather;
  auto collective = [parts = std::move(parts), fused, dtype = x->dtype, x = x->data, total = *totals](Channel& channel) {
    reduce(channel, parts, *kernels, dtype, x, total, &fused);
  };
  if (!kPrepare) return run_collective(endpoint, intent, std::move(collective));
  for (const Extent written : {extent_of(total), extent_of(normed)}) {
    if (written.overlaps({extent_of(partial), extent_of(residual), extent_of(weight), extent_of(bias)})) Py_RETURN_FALSE;
  }
  if (extent_of(total).overlaps(extent_of(normed))) Py_RETURN_FALSE;
  return new_call(on_channel(endpoint, intent, std::move(collective)), endpoint.memory);
}

// Runs a tuple of prepared calls, and returns as `run_unlocked` does. Collectives among them need their group's endpoint.
PyObject* py_run(PyObject* args) {
  PyObject* capsules;
  Endpoint endpoint{};
  if (!PyArg_ParseTuple(args, "O!|O&", &PyTuple_Type, &capsules, to_endpoint, &endpoint)) return nullptr;
  std::vector<const Call*> calls(PyTuple_Size(capsules));
  for (size_t at = 0; at < calls.size(); ++at) {
    PyObject* capsule = PyTuple_GetItem(capsules, at);
    if (!PyCapsule_IsValid(capsule, kCallName)) return PyErr_Format(PyExc_TypeError, "%R is not a prepared call", capsule);
    calls[at] = static_cast<Call*>(PyCapsule_GetPointer(capsule, kCallName));
    if (calls[at]->shared_memory && calls[at]->shared_memory != endpoint.memory) {
      return PyErr_Format(PyExc_ValueError, "a collective runs only on the transport that prepared it");
    }
  }
  return run_unlocked(endpoint, [&](Watchdog& watchdog) {
    for (const Call* call : calls) call->run(watchdog);
  });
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
    add_norm(DType(dtype), norm, rows, x, residual, total, out, threads);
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

// Returns None for operands that the kernel doesn't take. The result has the dtype of `like`.
PyObject* py_linear(PyObject* args) {
  PyObject *input, *weights, *bias, *like;
  int max_tokens, threads;
  if (!PyArg_ParseTuple(args, "OO!OOii", &input, &PyTuple_Type, &weights, &bias, &like, &max_tokens, &threads)) return nullptr;
  const auto x = dense(input);
  if (!x || !x->ndim || x->count > max_tokens * x->shape.back()) Py_RETURN_NONE;
  const auto products = products_of(*x, weights, bias);
  if (!products) Py_RETURN_NONE;
  Ref result = call(torch.new_empty, like, shape_with_last(*x, products->out_features));
  const auto out = dense(result);
  if (!out || out->count != products->tokens * products->out_features) Py_RETURN_NONE;
  Unlocked unlocked;
  products->run(out->dtype, out->data, threads);
  return result.release();
}

// Fills `out` with a weight's rows from `first` on. Returns False for operands that the kernel doesn't take.
PyObject* py_unpack(PyObject* args) {
  PyObject *source, *output;
  long long first;
  int threads;
  if (!PyArg_ParseTuple(args, "OLOi", &source, &first, &output, &threads)) return nullptr;
  const auto weight = weight_of(source);
  const auto out = dense(output);
  if (!weight || !out || out->ndim != 2 || weight->overlaps(extent_of(output))) Py_RETURN_FALSE;
  const Matrix& matrix = weight->matrix;
  if (first < 0 || out->shape[0] > matrix.rows - first || out->shape[1] != matrix.columns) Py_RETURN_FALSE;
  {
    Unlocked unlocked;
    for_each_part(out->shape[0], matrix.columns, threads, [&](int64_t begin, int64_t end) {
      strided->unpack(matrix, first + begin, first + end, out->dtype, out->data + begin * matrix.columns * element_bytes(out->dtype));
    });
  }
  Py_RETURN_TRUE;
}

PyObject* py_instruction_set(PyObject*, PyObject*) { return PyUnicode_FromString(strided->name); }

PyObject* py_use_portable(PyObject*, PyObject* portable) {
  kernels = portable == Py_True || !avx2_kernels() ? portable_kernels() : avx2_kernels();
  strided = strided_kernels(portable == Py_True ? 128 : 512);
  Py_RETURN_NONE;
}

PyObject* py_limit_vectors(PyObject*, PyObject* args) {
  int bits;
  if (!PyArg_ParseTuple(args, "i", &bits)) return nullptr;
  strided = strided_kernels(bits);
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"add_norm", py_add_norm, METH_VARARGS, "add_norm(dtype, norm, rows, x, residual, total, out, threads)"},
    {"norm_backward", py_norm_backward, METH_VARARGS, "norm_backward(dtype, job, threads)"},
    {"linear", guarded<py_linear>, METH_VARARGS, "linear(x, weights, bias, like, max_tokens, threads)"},
    {"unpack", guarded<py_unpack>, METH_VARARGS, "unpack(weight, first, out, threads)"},
    {"all_gather", guarded<py_all_gather>, METH_VARARGS, "all_gather(endpoint, intent, partition, piece, whole)"},
    {"all_to_all", guarded<py_all_to_all>, METH_VARARGS, "all_to_all(endpoint, intent, outgoing, incoming, longest)"},
    {"reduce", guarded<py_reduce>, METH_VARARGS, "reduce(endpoint, intent, partition, dtype, whole, piece)"},
    {"reduce_norm", guarded<py_reduce_norm<false>>, METH_VARARGS,
     "reduce_norm(endpoint, intent, partition, partial, residual, weight, bias, total, normed, centered, eps, weight_offset, gather, threads)"},
    {"prepare_reduce_norm", guarded<py_reduce_norm<true>>, METH_VARARGS, "Takes the arguments of reduce_norm."},
    {"prepare_all_reduce", guarded<py_prepare_all_reduce>, METH_VARARGS,
     "prepare_all_reduce(endpoint, intent, partition, dtype, tensor, total)"},
    {"run", guarded<py_run>, METH_VARARGS, "run(calls[, endpoint])"},
    {"instruction_set", py_instruction_set, METH_NOARGS, "The name of the kernels in use."},
    {"use_portable", py_use_portable, METH_O, "Lets tests run the portable kernels on any processor."},
    {"limit_vectors", py_limit_vectors, METH_VARARGS, "Lets tests run strided kernels of at most so many bits."},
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
  strided = strided_kernels(512);
  PyObject* module = PyModule_Create(&definition);
  if (!module || add_dispatch(module) || add_notes(module) || add_calls(module) || add_contents(module) ||
      PyModule_AddIntConstant(module, "BOX_BYTES", kBoxBytes) ||
      PyModule_AddIntConstant(module, "RANK_BYTES", kRankBytes) || PyModule_AddIntConstant(module, "THREADED", kThreaded)) {
    Py_XDECREF(module);
    return nullptr;
  }
  return module;
}
