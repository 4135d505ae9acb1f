#include "contents.h"

#include <cstring>
#include <new>

#include "tensors.h"

namespace sharded {
namespace {

using namespace python;

constexpr Py_ssize_t kAhead = 16;  // the caches are cold, and the objects lie all over the heap

// The objects that are expected, in turn.
struct Expected {
  PyObject* objects;
  Py_ssize_t size, at = 0;

  bool next_is(PyObject* object) { return at < size && PyTuple_GetItem(objects, at++) == object; }
};

bool holds(PyObject* container, Expected& expected) {
  if (PyDict_Check(container)) {
    PyObject *key, *value;
    for (Py_ssize_t at = 0, left = PyDict_Size(container); left && PyDict_Next(container, &at, &key, &value); --left) {
      if (!expected.next_is(key) || !expected.next_is(value)) return false;
    }
  } else if (PyList_Check(container)) {
    for (Py_ssize_t at = 0, size = PyList_Size(container); at < size; ++at) {
      if (!expected.next_is(PyList_GetItem(container, at))) return false;
    }
  } else if (!PyAnySet_Check(container)) {
    if (!expected.next_is(type_of(container)) || !expected.next_is(Ref(PyObject_GenericGetDict(container, nullptr)))) return false;
  } else if (PySet_Size(container)) {
    static const auto iterate = reinterpret_cast<getiterfunc>(PyType_GetSlot(&PySet_Type, Py_tp_iter));  // not a subclass's
    const Ref items(iterate(container));
    while (PyObject* item = PyIter_Next(items)) {
      if (!expected.next_is(Ref(item))) return false;
    }
    if (PyErr_Occurred()) throw PythonError{};
  }
  return expected.next_is(container);
}

// CPython keeps a pointer to a dict's table after two other words. This is only a hint, so another layout does no harm.
void prefetch_table(PyObject* container) {
  constexpr int64_t kOffset = sizeof(PyObject) + 2 * sizeof(void*), kBytesPerItem = 32, kMostBytes = 768;
  if (!PyDict_Check(container)) return;
  const int64_t size = PyDict_Size(container);
  if (!size) return;
  const char* table;
  std::memcpy(&table, reinterpret_cast<char*>(container) + kOffset, sizeof table);
  for (int64_t at = 0; at < 128 + size * kBytesPerItem && at < kMostBytes; at += 64) __builtin_prefetch(table + at);
}

// Likewise, torch keeps a pointer to a tensor's body in one of the first two words.
void prefetch_body(PyObject* tensor) {
  const char* words[2];
  std::memcpy(words, reinterpret_cast<char*>(tensor) + sizeof(PyObject), sizeof words);
  for (const char* body : words) {
    for (int at = 0; at < 192; at += 64) __builtin_prefetch(body + at);
  }
}

PyObject* py_same_contents(PyObject*, PyObject* args) try {
  PyObject *containers, *contents;
  if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &containers, &PyTuple_Type, &contents)) return nullptr;
  Expected expected{contents, PyTuple_Size(contents)};
  for (Py_ssize_t at = 0, count = PyTuple_Size(containers); at < count; ++at) {
    if (at + 2 * kAhead < count) {
      const char* later = reinterpret_cast<char*>(PyTuple_GetItem(containers, at + 2 * kAhead));
      __builtin_prefetch(later), __builtin_prefetch(later + 40);
      prefetch_table(PyTuple_GetItem(containers, at + kAhead));
    }
    if (!holds(PyTuple_GetItem(containers, at), expected)) Py_RETURN_FALSE;
  }
  return PyBool_FromLong(expected.at == expected.size);
} catch (const PythonError&) {
  return nullptr;
}

// Bytes that change with any tensor's address, device, dtype, sizes or strides. None if DLPack can't describe one.
PyObject* py_places_of(PyObject*, PyObject* tensors) try {
  std::vector<int64_t> facts;
  const Py_ssize_t count = PyList_Size(tensors);
  for (Py_ssize_t at = 0; at < count; ++at) {
    if (at + 2 * kAhead < count) {
      __builtin_prefetch(PyList_GetItem(tensors, at + 2 * kAhead));
      prefetch_body(PyList_GetItem(tensors, at + kAhead));
    }
    DLTensor tensor;
    if (torch.exchange->describe(PyList_GetItem(tensors, at), &tensor)) {
      PyErr_Clear();
      Py_RETURN_NONE;
    }
    facts.insert(facts.end(), {int64_t(intptr_t(tensor.data + tensor.byte_offset)), tensor.device_type, tensor.device_id,
                               tensor.type_code, tensor.bits, tensor.ndim});
    facts.insert(facts.end(), tensor.shape, tensor.shape + tensor.ndim);
    if (tensor.strides) facts.insert(facts.end(), tensor.strides, tensor.strides + tensor.ndim);
  }
  return count < 0 ? nullptr : PyBytes_FromStringAndSize(reinterpret_cast<char*>(facts.data()), facts.size() * sizeof(int64_t));
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

PyMethodDef methods[] = {
    {"places_of", py_places_of, METH_O, "places_of(tensors): where the plain tensors in this list lie, as bytes."},
    {"same_contents", py_same_contents, METH_VARARGS,
     "same_contents(containers, contents): whether `contents` is each container's objects and then the container itself. "
     "A dict's objects are its keys and values in turns. Those of what is no list or set either are its type and its dict."},
    {nullptr, nullptr, 0, nullptr},
};

}  // namespace

int add_contents(PyObject* module) { return PyModule_AddFunctions(module, methods); }

}  // namespace sharded
