// Reads and makes torch's tensors, through DLPack's C interface. A decode step calls kernels hundreds of times with
// cold caches, and asking each tensor for its address, sizes and dtype from Python would cost more than many of them.
#pragma once

#include <optional>
#include <vector>

#include "objects.h"
#include "rows.h"

namespace sharded::python {

// The parts of DLPack 1.x that are used here.
struct DLTensor {
  char* data;
  int32_t device_type, device_id, ndim;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};
struct DLExchange {
  uint32_t major, minor;
  void *earlier_version, *allocate, *export_owned, *import_owned;
  int (*describe)(void* tensor, DLTensor* out);
};
constexpr int kDLCpu = 1, kDLInt = 0, kDLUnsigned = 1, kDLFloat = 2, kDLBfloat = 4, kDLComplex = 5, kDLBool = 6;

inline struct Torch {
  const DLExchange* exchange;
  PyObject *tensor_type, *parameter_type, *is_neg, *new_empty;
} torch;

inline void learn_torch() {
  const Ref module(PyImport_ImportModule("torch")), nn(PyImport_ImportModule("torch.nn"));
  torch.tensor_type = Ref(PyObject_GetAttrString(module, "Tensor")).release();
  torch.parameter_type = Ref(PyObject_GetAttrString(nn, "Parameter")).release();
  torch.is_neg = Ref(PyObject_GetAttrString(torch.tensor_type, "is_neg")).release();
  torch.new_empty = Ref(PyObject_GetAttrString(torch.tensor_type, "new_empty")).release();
  const Ref capsule(PyObject_GetAttrString(torch.tensor_type, "__dlpack_c_exchange_api__"));
  torch.exchange = static_cast<const DLExchange*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (torch.exchange && torch.exchange->major == 1 && torch.exchange->describe) return;
  PyErr_SetString(PyExc_ImportError, "this version of torch doesn't offer DLPack 1's C interface");
  throw PythonError{};
}

// A contiguous tensor on the CPU, whose memory holds its elements just as they read.
struct Dense {
  char* data;
  DType dtype;
  int64_t count;
  int ndim;
  std::vector<int64_t> shape;
};

inline std::optional<DType> dtype_of(const DLTensor& tensor) {
  if (tensor.type_code == kDLFloat && tensor.bits == 32) return kFloat32;
  if (tensor.type_code == kDLFloat && tensor.bits == 16) return kFloat16;
  if (tensor.type_code == kDLBfloat && tensor.bits == 16) return kBFloat16;
  return std::nullopt;
}

inline int64_t count_of(const DLTensor& tensor) {
  int64_t count = 1;
  for (int dim = 0; dim < tensor.ndim; ++dim) count *= tensor.shape[dim];
  return count;
}

inline bool has_gaps(const DLTensor& tensor) {
  int64_t count = 1;
  for (int dim = tensor.ndim - 1; dim >= 0; count *= tensor.shape[dim--]) {
    if (tensor.shape[dim] != 1 && tensor.strides && tensor.strides[dim] != count) return true;
  }
  return false;
}

// A plain tensor on the CPU, with any strides. Nothing, for any other tensor or object.
inline std::optional<DLTensor> on_cpu(PyObject* object) {
  if (type_of(object) != torch.tensor_type && type_of(object) != torch.parameter_type) return std::nullopt;
  if (call(torch.is_neg, object) != Py_False) return std::nullopt;
  DLTensor tensor;
  if (torch.exchange->describe(object, &tensor)) {  // it has no memory, as a sparse or a batched one
    PyErr_Clear();
    return std::nullopt;
  }
  if (tensor.device_type != kDLCpu || (!tensor.data && count_of(tensor))) return std::nullopt;
  return tensor;
}

// Nothing, for any other tensor or object.
inline std::optional<Dense> dense(PyObject* object) {
  const std::optional<DLTensor> tensor = on_cpu(object);
  const std::optional<DType> dtype = tensor ? dtype_of(*tensor) : std::nullopt;
  if (!dtype) return std::nullopt;
  const int64_t count = count_of(*tensor);
  if (count && has_gaps(*tensor)) return std::nullopt;
  return Dense{tensor->data + tensor->byte_offset, *dtype, count, tensor->ndim, {tensor->shape, tensor->shape + tensor->ndim}};
}

// The address of a dense tensor with `count` such elements, or null for None. Nothing, for anything else.
inline std::optional<char*> address_of(PyObject* object, DType dtype, int64_t count) {
  if (object == Py_None) return nullptr;
  const std::optional<Dense> tensor = dense(object);
  if (!tensor || tensor->dtype != dtype || tensor->count != count) return std::nullopt;
  return tensor->data;
}

// The sizes of `like`, with another last one.
inline Ref shape_with_last(const Dense& like, int64_t last) {
  Ref shape(PyTuple_New(like.ndim));
  for (int dim = 0; dim < like.ndim; ++dim) put(shape, dim, Ref(PyLong_FromLongLong(dim + 1 < like.ndim ? like.shape[dim] : last)));
  return shape;
}

}  // namespace sharded::python
