// Checks the operands of products, and shares their rows among threads.
#pragma once

#include <cstring>
#include <optional>
#include <vector>

#include "calls.h"
#include "views.h"

namespace sharded {

// Calls `body(first, last)` for each thread's part of the rows.
template <class Body>
void for_each_part(int64_t rows, int64_t work_in_row, int threads, const Body& body) {
  constexpr int64_t kLeastWork = 16384, kAlignment = 16;
  const int64_t parts = std::clamp<int64_t>(rows * work_in_row / kLeastWork, 1, threads);
  const int64_t length = ((rows + parts - 1) / parts + kAlignment - 1) / kAlignment * kAlignment;
  for_each_row(parts, length * work_in_row, threads, [&](int64_t part) {
    if (part * length < rows) body(part * length, std::min(rows, (part + 1) * length));
  });
}

inline void multiply(Linear op, int threads) {
  constexpr int64_t kMostTokens = 66;  // in whole tiles; more would leave the cache
  for (int64_t left = op.tokens; left > 0; left -= kMostTokens) {
    op.tokens = std::min(left, kMostTokens);
    for_each_part(op.stream_length(), kStreams * op.weight.columns * op.tokens, threads,
                  [&](int64_t first, int64_t last) { strided->linear(op, first, last); });
    op.x += op.tokens * op.weight.columns * element_bytes(op.dtype), op.out += op.tokens * op.out_stride;
  }
}

// A matrix, or the first of a stack.
struct Weight {
  Matrix matrix;
  int64_t count, steps[3];    // the bytes from one matrix's values, scales and zeros to the next one's
  python::Extent extents[3];  // of those

  Matrix at(int64_t index) const {
    Matrix moved = matrix;
    moved.values += index * steps[0], moved.scales += index * steps[1], moved.zeros += index * steps[2];
    return moved;
  }
  bool fits(DType dtype, int64_t columns) const { return matrix.columns == columns && (matrix.code != kPlain || matrix.dtype == dtype); }
  bool overlaps(python::Extent other) const { return other.overlaps({extents[0], extents[1], extents[2]}); }
};

// The length of a block, or 0 unless so many of them cover the dim. One block always does.
inline int64_t block_length(int64_t size, int64_t blocks, int64_t stated) {
  return blocks == 1 ? std::max<int64_t>(size, 1) : stated > 0 && (size + stated - 1) / stated == blocks ? stated : 0;
}

// Of a tensor or a `Packed`. Nothing, for one that the kernels don't take.
inline std::optional<Weight> weight_of(PyObject* object, bool is_stack = false) {
  using namespace python;
  PyObject* parts[3] = {object, Py_None, Py_None};
  const char* name = nullptr;
  long long block_rows = 0, block_columns = 0;
  if (PyTuple_Check(object) && !PyArg_ParseTuple(object, "OOOsLL", parts, parts + 1, parts + 2, &name, &block_rows, &block_columns)) {
    throw PythonError{};
  }
  Weight weight{};
  std::optional<View> views[3];
  const int down = is_stack, across = down + 1;
  for (int part = 0; part < 3; ++part) {
    if (part && parts[part] == Py_None) continue;
    const auto& view = views[part] = view_of(parts[part]);
    if (!view || view->ndim() != across + 1 || (is_stack && view->shape[0] != views[0]->shape[0])) return std::nullopt;
    if (!view->steps_by(across, view->item_bytes) || !view->steps_by(down, view->shape[across] * view->item_bytes)) return std::nullopt;
    weight.steps[part] = view->strides[0], weight.extents[part] = view->extent();
  }
  const auto& [values, scales, zeros] = views;
  const int64_t rows = values->shape[down], width = values->shape[across];
  weight.count = is_stack ? values->shape[0] : 1;
  if (!width || (name ? !scales : !values->dtype)) return std::nullopt;
  if (!name) {
    weight.matrix = {kPlain, *values->dtype, false, rows, width, width * values->item_bytes, 1, width, 0, values->data, nullptr, nullptr};
    return weight;
  }

  const auto is_named = [&](const char* each) { return !std::strcmp(each, name); };
  const Code code = Code(std::find_if(std::begin(kCodeNames), std::end(kCodeNames), is_named) - kCodeNames);
  if (code == kPlain || !values->has_type(code == kInt8 ? kDLInt : kDLUnsigned, 1)) return std::nullopt;
  if (!scales->dtype && !scales->has_type(kDLUnsigned, 1)) return std::nullopt;
  if (zeros && (!zeros->has_type(kDLInt, 1) || zeros->shape != scales->shape || (code != kInt8 && code != kInt4))) return std::nullopt;
  const int64_t columns = code == kInt8 || code == kFp8 ? width : 2 * width, blocks_across = scales->shape[across];
  block_rows = block_length(rows, scales->shape[down], block_rows), block_columns = block_length(columns, blocks_across, block_columns);
  if (!block_rows || !block_columns || (blocks_across > 1 && block_columns % kStepColumns)) return std::nullopt;
  weight.matrix = {code, scales->dtype.value_or(kFloat32), !scales->dtype, rows, columns, width, block_rows, block_columns, blocks_across,
                   values->data, scales->data, zeros ? zeros->data : nullptr};
  return weight;
}

// The products of one input with several weights, side by side in one output.
struct Products {
  int64_t tokens, out_features;
  std::vector<Linear> parts;  // still without their outputs

  void run(DType dtype, char* out, int threads) const {
    for (Linear op : parts) {
      op.out_dtype = dtype, op.out = out, op.out_stride = out_features * element_bytes(dtype);
      multiply(op, threads);
      out += op.weight.rows * element_bytes(dtype);
    }
  }
};

// Nothing, for operands that the kernel doesn't take, or for a weight that overlaps what is `written`.
inline std::optional<Products> products_of(const python::Dense& x, PyObject* weights, PyObject* bias, python::Extent written = {}) {
  if (!x.ndim || !x.count) return std::nullopt;
  Products products{x.count / x.shape.back(), 0, {}};
  for (Py_ssize_t index = 0; index < PyTuple_Size(weights); ++index) {
    const auto weight = weight_of(PyTuple_GetItem(weights, index));
    if (!weight || !weight->fits(x.dtype, x.shape.back()) || weight->overlaps(written)) return std::nullopt;
    const Matrix& matrix = weight->matrix;
    Matrix* last = index ? &products.parts.back().weight : nullptr;
    products.out_features += matrix.rows;
    if (last && last->code == kPlain && matrix.code == kPlain && matrix.values == last->values + last->rows * last->row_bytes) {
      last->rows += matrix.rows;  // it follows the last one in memory
    } else {
      products.parts.push_back({matrix, x.dtype, x.dtype, products.tokens, x.data, nullptr, nullptr, 0});
    }
  }
  const auto biases = python::address_of(bias, x.dtype, products.out_features);
  if (!biases) return std::nullopt;
  int64_t done = 0;
  for (Linear& op : products.parts) {
    op.bias = *biases ? *biases + done * element_bytes(x.dtype) : nullptr;
    done += op.weight.rows;
  }
  return products;
}

}  // namespace sharded
