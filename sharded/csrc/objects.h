// Python objects in C++: a reference releases itself, and a failed call throws.
#pragma once

#include <Python.h>

#include <cstdint>
#include <utility>

namespace sharded::python {

struct PythonError {};  // Python's exception is set

// An owned reference.
class Ref {
 public:
  Ref() = default;
  explicit Ref(PyObject* result) : object_(result) {
    if (!result) throw PythonError{};
  }
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  operator PyObject*() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_ = nullptr;
};

inline Ref share(PyObject* borrowed) { return Ref(Py_XNewRef(borrowed)); }
inline Ref get(PyObject* object, PyObject* name) { return Ref(PyObject_GetAttr(object, name)); }
inline void put(PyObject* tuple, Py_ssize_t index, Ref item) { PyTuple_SetItem(tuple, index, item.release()); }

inline void set(PyObject* object, PyObject* name, PyObject* value) {
  if (PyObject_SetAttr(object, name, value)) throw PythonError{};
}

template <class... Arguments>
Ref call(PyObject* function, const Arguments&... arguments) {
  return Ref(PyObject_CallFunctionObjArgs(function, static_cast<PyObject*>(arguments)..., nullptr));
}

inline Ref call(PyObject* function) { return Ref(PyObject_CallNoArgs(function)); }

template <class... Items>
Ref tuple_of(const Items&... items) {
  return Ref(PyTuple_Pack(sizeof...(items), static_cast<PyObject*>(items)...));
}

inline bool equal(PyObject* a, PyObject* b) {
  const int result = a == b ? 1 : PyObject_RichCompareBool(a, b, Py_EQ);
  if (result < 0) throw PythonError{};
  return result;
}

// An object's own attributes, in its dict. That is quicker than asking the object, which first searches its class.
class Attributes {
 public:
  explicit Attributes(PyObject* object) : dict_(PyObject_GenericGetDict(object, nullptr)) {}

  Ref find(PyObject* name) const {  // None if there is no such attribute
    PyObject* found = PyDict_GetItemWithError(dict_, name);
    return share(found || PyErr_Occurred() ? found : Py_None);
  }

  void set(PyObject* name, PyObject* value) const {
    if (PyDict_SetItem(dict_, name, value)) throw PythonError{};
  }

 private:
  Ref dict_;
};

inline uint64_t mixed(uint64_t hash, uint64_t part) {
  hash = (hash ^ part) * 0x9E3779B97F4A7C15;
  return hash ^ (hash >> 32);
}

inline PyObject* type_of(PyObject* object) { return reinterpret_cast<PyObject*>(Py_TYPE(object)); }

}  // namespace sharded::python
