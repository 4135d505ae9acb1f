// The products of one input with several weights, side by side in one output.
#pragma once

#include <optional>
#include <vector>

#include "calls.h"
#include "tensors.h"

namespace sharded {

inline void multiply(DType dtype, const Linear& op, int threads) {
  for_each_row(op.stream_length(), kStreams * op.in_features, threads, [&](int64_t first) { kernels->linear(dtype, op, first); });
}

struct Products {
  DType dtype;
  int64_t tokens, out_features;
  std::vector<Linear> parts;  // still without their outputs

  void run(char* out, int threads) const {
    for (Linear op : parts) {
      op.out = out, op.out_stride = out_features;
      multiply(dtype, op, threads);
      out += op.out_features * element_bytes(dtype);
    }
  }
};

// Nothing, for operands that the kernel doesn't take. With a scale, the tuple has one weight, and it is int8.
inline std::optional<Products> products_of(const python::Dense& x, PyObject* weights, PyObject* bias, PyObject* scale) {
  if (x.dtype == kInt8 || !x.ndim || !x.count) return std::nullopt;
  const int64_t in_features = x.shape[x.ndim - 1], item_bytes = element_bytes(x.dtype);
  Products products{x.dtype, x.count / in_features, 0, {}};
  std::vector<Linear>& parts = products.parts;
  for (Py_ssize_t index = 0; index < PyTuple_Size(weights); ++index) {
    const auto weight = python::dense(PyTuple_GetItem(weights, index));
    if (!weight || weight->dtype != (scale == Py_None ? x.dtype : kInt8)) return std::nullopt;
    if (weight->ndim != 2 || weight->shape[1] != in_features) return std::nullopt;
    const int64_t rows = weight->shape[0];
    products.out_features += rows;
    if (index && weight->data == parts.back().weight + parts.back().out_features * in_features * item_bytes) {
      parts.back().out_features += rows;  // it follows the last one in memory
    } else {
      parts.push_back({products.tokens, in_features, rows, x.data, weight->data});
    }
  }
  const auto biases = python::address_of(bias, x.dtype, products.out_features);
  const auto scales = python::address_of(scale, kFloat32, products.out_features);
  if (!biases || !scales || (scale != Py_None && PyTuple_Size(weights) != 1)) return std::nullopt;
  int64_t done = 0;
  for (Linear& op : parts) {
    op.bias = *biases ? *biases + done * item_bytes : nullptr, op.scale = *scales;
    done += op.out_features;
  }
  return products;
}

}  // namespace sharded
