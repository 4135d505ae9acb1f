// The twins of what is done here are in dispatch/noting.py and comm/agreement/ledger.py. They must change together.
#include "notes.h"

#include <algorithm>

#include "dispatch_torch.h"
#include "sketch.h"

namespace sharded {
namespace {

using namespace python;

// What comm/agreement/ledger.py hands over.
PyObject* dtype_names = nullptr;
long long most_notes;

Ref bytes_of(const Sketch& sketch) { return Ref(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(sketch.data()), sizeof sketch)); }

// `Ledger.describe`, which is asked for all but the commonest values.
class Describer {
 public:
  explicit Describer(PyObject* ledger) : ledger_(ledger) {}

  Ref operator()(PyObject* value, int depth = 0) const {
    if (type_of(value) == given.ShardedTensor) return share(Py_None);
    if (value == Py_None || PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyBool_Check(value)) return share(value);
    if (PyTuple_CheckExact(value) && depth < kDeepest) return items(value, 0, depth + 1);
    if (PyList_CheckExact(value) && depth < kDeepest) return items(Ref(PyList_AsTuple(value)), 0, depth + 1);
    if (const auto tensor = on_cpu(value)) {
      if (Ref described = plain_tensor(value, *tensor)) return described;
    }
    return call(get(ledger_, names.describe), value);
  }

  Ref items(PyObject* values, Py_ssize_t ignored, int depth = 0) const {
    const Py_ssize_t count = PyTuple_Size(values);
    Ref described(PyTuple_New(count));
    for (Py_ssize_t index = 0; index < count; ++index) {
      put(described, index, index < ignored ? share(Py_None) : (*this)(PyTuple_GetItem(values, index), depth));
    }
    return described;
  }

 private:
  static constexpr int kDeepest = 8;

  Ref plain_tensor(PyObject* value, const DLTensor& tensor) const {
    const int64_t count = count_of(tensor);
    const bool is_small = count <= kLargestSmall;
    const auto sketch = count ? sketch_of(tensor, !is_small) : std::nullopt;
    if (!sketch) return Ref();
    Ref shape(PyTuple_New(tensor.ndim)), described(PyList_New(3));
    for (int dim = 0; dim < tensor.ndim; ++dim) put(shape, dim, Ref(PyLong_FromLongLong(tensor.shape[dim])));
    Ref parts[] = {Ref(PyObject_GetItem(dtype_names, read(value, members.dtype))), std::move(shape),
                   is_small ? bytes_of(*sketch) : call(get(ledger_, names.sketch_of_large), value, bytes_of(*sketch))};
    for (int index = 0; index < 3; ++index) PyList_SetItem(described, index, parts[index].release());
    return described;
  }

  PyObject* const ledger_;
};

// Borrowed, or null. Operands may come in lists.
PyObject* first_sharded(PyObject* value, int depth) {
  if (type_of(value) == given.ShardedTensor) return value;
  const bool is_tuple = PyTuple_Check(value);
  if (!depth || !(is_tuple || PyList_Check(value))) return nullptr;
  for (Py_ssize_t index = 0, count = is_tuple ? PyTuple_Size(value) : PyList_Size(value); index < count; ++index) {
    if (PyObject* found = first_sharded(is_tuple ? PyTuple_GetItem(value, index) : PyList_GetItem(value, index), depth - 1)) return found;
  }
  return nullptr;
}

void add(PyObject* ledger, PyObject* notes, PyObject* note) {
  if (PyList_Append(notes, note)) throw PythonError{};
  if (PyList_Size(notes) >= most_notes) call(get(ledger, names.fold));
}

void note_call(PyObject* op, bool writes_first, PyObject* args, PyObject* kwargs) {
  PyObject* operand = first_sharded(args, 2);
  if (!operand && kwargs) operand = first_sharded(Ref(PyDict_Values(kwargs)), 2);
  if (!operand) return;
  const Ref ledger = get(get(Attributes(operand).find(given.form_field), names.group), names.ledger);
  const Ref notes = get(ledger, names.notes);
  if (notes == Py_None) return;
  const Describer describe(ledger);
  const Ref positional = describe.items(args, writes_first);
  const Ref named = kwargs && PyDict_Size(kwargs) ? Ref(PyDict_New()) : share(Py_None);
  Py_ssize_t position = 0;
  for (PyObject *name, *value; kwargs && PyDict_Next(kwargs, &position, &name, &value);) {
    if (!equal(name, names.out) && !equal(name, names.device) && PyDict_SetItem(named, name, describe(value))) throw PythonError{};
  }
  add(ledger, notes, tuple_of(op, positional, named));
}

PyObject* py_configure_notes(PyObject*, PyObject* args) {
  PyObject* weights;
  if (!PyArg_ParseTuple(args, "SOL", &weights, &dtype_names, &most_notes)) return nullptr;
  Py_INCREF(dtype_names);
  if (PyBytes_Size(weights) != sizeof sketch_weights) return PyErr_Format(PyExc_ValueError, "a sketch has %d weights", kWeights);
  std::memcpy(sketch_weights, PyBytes_AsString(weights), sizeof sketch_weights);
  Py_RETURN_NONE;
}

PyObject* py_describe(PyObject*, PyObject* const* arguments, Py_ssize_t count) try {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "describe takes a ledger and a value");
  return Describer(arguments[0])(arguments[1]).release();
} catch (const PythonError&) {
  return nullptr;
}

PyObject* py_note_one(PyObject*, PyObject* const* arguments, Py_ssize_t count) try {
  if (count != 4) return PyErr_Format(PyExc_TypeError, "note_one takes a ledger, an op, a name and a value");
  PyObject* ledger = arguments[0];
  const Ref notes = get(ledger, names.notes), named(PyDict_New());
  if (notes == Py_None) Py_RETURN_NONE;
  if (PyDict_SetItem(named, arguments[2], Describer(ledger)(arguments[3]))) return nullptr;
  add(ledger, notes, tuple_of(arguments[1], Ref(PyTuple_New(0)), named));
  Py_RETURN_NONE;
} catch (const PythonError&) {
  return nullptr;
}

PyObject* py_sketch(PyObject*, PyObject* value) try {
  const auto tensor = on_cpu(value);
  const auto sketch = tensor && count_of(*tensor) ? sketch_of(*tensor, false) : std::nullopt;
  return (sketch ? bytes_of(*sketch) : share(Py_None)).release();
} catch (const PythonError&) {
  return nullptr;
}

PyMethodDef functions[] = {
    {"configure_notes", py_configure_notes, METH_VARARGS, "configure_notes(weights, dtype_names, most_notes)"},
    {"describe", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(py_describe)), METH_FASTCALL, "describe(ledger, value)"},
    {"note_one", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(py_note_one)), METH_FASTCALL, "note_one(ledger, op, name, value)"},
    {"sketch", py_sketch, METH_O, "The sketch of all elements, or None for a tensor that the kernel doesn't take."},
    {},
};

}  // namespace

PyObject* note_and_call(PyObject* entry, PyObject* op, bool writes_first, PyObject* args, PyObject* kwargs) {
  static thread_local bool is_in_an_op = false;
  if (is_in_an_op) return PyObject_Call(entry, args, kwargs);
  note_call(op, writes_first, args, kwargs);
  is_in_an_op = true;
  PyObject* result = PyObject_Call(entry, args, kwargs);
  is_in_an_op = false;
  return result;
}

int add_notes(PyObject* module) { return PyModule_AddFunctions(module, functions); }

}  // namespace sharded
