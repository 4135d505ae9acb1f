// The Python binding. It takes addresses and trusts them: the Python side checks dtypes, sizes and strides.
#include <Python.h>

#include <cstring>
#include <new>

#include "arguments.h"
#include "collectives.h"
#include "pages.h"

namespace sharded {
namespace {

const RowKernels* kernels = nullptr;

struct PythonError {};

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

// Bytes: the digest, and then the text, which may be cut short.
int to_intent(PyObject* object, void* out) {
  char* data;
  Py_ssize_t size;
  if (PyBytes_AsStringAndSize(object, &data, &size)) return 0;
  std::memcpy(out, data, std::min<size_t>(size, sizeof(Intent)));
  return 1;
}

// Returns None, or where ranks disagree, a peer and the text of its intent.
template <class Collective>
PyObject* run_collective(PyObject* endpoint, const Intent& intent, const Collective& collective) {
  PyObject* on_wait = PyTuple_GetItem(endpoint, 3);  // after the memory's address, the rank and the group's size
  if (!on_wait) return nullptr;
  char* memory = static_cast<char*>(PyLong_AsVoidPtr(PyTuple_GetItem(endpoint, 0)));
  const int rank = PyLong_AsLong(PyTuple_GetItem(endpoint, 1)), size = PyLong_AsLong(PyTuple_GetItem(endpoint, 2));
  if (PyErr_Occurred()) return nullptr;
  try {
    Unlocked unlocked(on_wait);
    Channel channel(memory, rank, size, intent, unlocked);
    collective(channel);
  } catch (const Disagreement& found) {
    const char* text = found.theirs.text;
    return Py_BuildValue("iN", found.peer, PyUnicode_DecodeUTF8(text, strnlen(text, sizeof found.theirs.text), "replace"));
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
  int dtype, gather = 0;
  FusedNorm fused{};
  if (!PyArg_ParseTuple(args, "OO&O&iO&O&|O&O&O&pi", &endpoint, to_intent, &intent, to_partition, &parts, &dtype, to_address,
                        &whole, to_address, &piece, to_norm, &fused.norm, to_address, &fused.residual, to_address, &fused.out,
                        &gather, &fused.threads)) return nullptr;
  fused.gather = gather;
  return run_collective(endpoint, intent, [&](Channel& channel) {
    reduce(channel, parts, *kernels, DType(dtype), whole, piece, fused.norm.hidden ? &fused : nullptr);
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

PyObject* py_linear(PyObject*, PyObject* args) {
  Linear op;
  int dtype, threads;
  long long tokens, in_features, out_features;
  if (!PyArg_ParseTuple(args, "iLLLO&O&O&O&i|O&", &dtype, &tokens, &in_features, &out_features, to_address, &op.x, to_address,
                        &op.weight, to_address, &op.bias, to_address, &op.out, &threads, to_address,
                        &op.scale)) return nullptr;
  op.tokens = tokens, op.in_features = in_features, op.out_features = out_features;
  {
    Unlocked unlocked;
    for_each_row(op.stream_length(), kStreams * in_features, threads, [&](int64_t first) { kernels->linear(DType(dtype), op, first); });
  }
  Py_RETURN_NONE;
}

PyObject* py_instruction_set(PyObject*, PyObject*) { return PyUnicode_FromString(kernels->name); }

PyObject* py_use_portable(PyObject*, PyObject* portable) {
  kernels = portable == Py_True || !avx2_kernels() ? portable_kernels() : avx2_kernels();
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"add_norm", py_add_norm, METH_VARARGS, "add_norm(dtype, norm, rows, x, residual, total, out, threads)"},
    {"linear", py_linear, METH_VARARGS, "linear(dtype, tokens, in_features, out_features, x, weight, bias, out, threads[, scale])"},
    {"all_gather", py_all_gather, METH_VARARGS, "all_gather(endpoint, intent, partition, piece, whole)"},
    {"all_to_all", py_all_to_all, METH_VARARGS, "all_to_all(endpoint, intent, outgoing, incoming, longest)"},
    {"reduce", py_reduce, METH_VARARGS, "reduce(endpoint, intent, partition, dtype, whole, piece[, norm, residual, out, gather, threads])"},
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
  kernels = avx2_kernels() ? avx2_kernels() : portable_kernels();
  PyObject* module = PyModule_Create(&definition);
  if (!module || PyModule_AddIntConstant(module, "BOX_BYTES", kBoxBytes) ||
      PyModule_AddIntConstant(module, "RANK_BYTES", kRankBytes) || PyModule_AddIntConstant(module, "THREADED", kThreaded)) {
    Py_XDECREF(module);
    return nullptr;
  }
  return module;
}
