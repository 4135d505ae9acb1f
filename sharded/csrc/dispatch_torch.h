// All that native dispatch knows of torch and of the package. It is handed over at import, so no header is needed.
#pragma once

#include "objects.h"

namespace sharded::python {

// What dispatch/native_entry.py hands over. It stays for the life of the process.
#define GIVEN(X)                                                                                                    \
  X(step_cache) X(recipe_of) X(ShardedTensor) X(AliasState) X(Tensor) X(Parameter) X(MethodType) X(strided) X(cpu)  \
  X(copy) X(is_grad_enabled) X(any_requires_grad) X(is_autocast_on) X(autocast_state) X(get_default_dtype)          \
  X(is_inference_mode_enabled) X(make_wrapper) X(forbid_data_ptr) X(local_field) X(form_field) X(residual_field)    \
  X(aliases_field) X(has_base_field) X(origin_field)
// Attributes of our own objects and of slices, as interned strings.
#define NAMES(X)                                                                                                    \
  X(views) X(viewed) X(shape) X(wrapper_strides) X(func) X(form) X(slots) X(constants) X(keywords) X(remake)        \
  X(start) X(stop) X(step) X(group) X(ledger) X(notes) X(describe) X(sketch_of_large) X(fold) \
  X(out) X(device)
#define TENSOR_PROPERTIES(X) X(device) X(dtype) X(is_cpu) X(is_nested) X(layout) X(shape)
#define TENSOR_METHODS(X) X(contiguous) X(stride)

// A member of torch's Tensor. Looking it up would cost as much as running it, so only subclasses pay for that.
struct Member {
  PyObject *name, *descriptor;
  descrgetfunc getter;
};

#define OBJECT(name) PyObject* name;
#define MEMBER(name) Member name;
inline struct Given { GIVEN(OBJECT) } given;
inline struct Names { NAMES(OBJECT) } names;
inline struct Members { TENSOR_PROPERTIES(MEMBER) TENSOR_METHODS(MEMBER) } members;

inline bool is_tensor(PyObject* value) { return PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(given.Tensor)); }
inline bool is_torchs_own(PyObject* tensor) { return type_of(tensor) == given.Tensor || type_of(tensor) == given.Parameter; }

inline Ref read(PyObject* tensor, const Member& property) {
  if (!is_torchs_own(tensor) || !property.getter) return get(tensor, property.name);
  return Ref(property.getter(property.descriptor, tensor, type_of(tensor)));
}

inline Ref call_method(PyObject* tensor, const Member& method) {
  return is_torchs_own(tensor) ? call(method.descriptor, tensor) : call(get(tensor, method.name));
}

inline Ref device_of(PyObject* tensor) {  // asking for it makes a new object
  return read(tensor, members.is_cpu) == Py_True ? share(given.cpu) : read(tensor, members.device);
}

inline Member find_member(const char* name) {
  PyObject* descriptor = Ref(PyObject_GetAttrString(given.Tensor, name)).release();
  void* getter = PyType_GetSlot(Py_TYPE(descriptor), Py_tp_descr_get);
  return {Ref(PyUnicode_InternFromString(name)).release(), descriptor, reinterpret_cast<descrgetfunc>(getter)};
}

inline void take_given(PyObject* objects) {
#define TAKE(name) given.name = Ref(PyMapping_GetItemString(objects, #name)).release();
#define INTERN(name) names.name = Ref(PyUnicode_InternFromString(#name)).release();
#define FIND(name) members.name = find_member(#name);
  GIVEN(TAKE)
  NAMES(INTERN)
  TENSOR_PROPERTIES(FIND)
  TENSOR_METHODS(FIND)
}

}  // namespace sharded::python
