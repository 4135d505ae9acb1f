// A tensor's place in memory, and the checks that a prepared call makes of it.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <vector>

#include "strided.h"
#include "tensors.h"

namespace sharded::python {

using Sizes = std::vector<int64_t>;

// A range of addresses.
struct Extent {
  const char* data;  // null for an operand that is absent
  int64_t bytes;

  bool overlaps(Extent other) const {
    return data && other.data && bytes && other.bytes && data < other.data + other.bytes && other.data < data + bytes;
  }
  bool overlaps(std::initializer_list<Extent> others) const {
    return std::any_of(others.begin(), others.end(), [&](Extent other) { return overlaps(other); });
  }
  bool partly_overlaps(Extent other) const { return overlaps(other) && (data != other.data || bytes != other.bytes); }
};

// A plain tensor of real numbers on the CPU.
struct View {
  char* data;
  int type_code;  // DLPack's
  int64_t item_bytes, count;
  std::optional<DType> dtype;  // only fp32, bf16 and fp16
  Sizes shape, strides;        // strides are in bytes, and 0 for a dim of size 1

  int ndim() const { return shape.size(); }
  bool has_type(int code, int64_t bytes) const { return type_code == code && item_bytes == bytes; }
  bool steps_by(int dim, int64_t bytes) const { return !count || shape[dim] == 1 || strides[dim] == bytes; }

  bool is_contiguous() const {
    int64_t bytes = item_bytes;
    for (int dim = ndim() - 1; dim >= 0; bytes *= shape[dim--]) {
      if (!steps_by(dim, bytes)) return false;
    }
    return true;
  }

  Extent extent() const {
    int64_t bytes = item_bytes;
    for (int dim = 0; dim < ndim(); ++dim) bytes += (shape[dim] - 1) * strides[dim];
    return {data, count ? bytes : 0};
  }

  // False only if each element surely has an address of its own.
  bool may_overlap_itself() const {
    std::vector<std::pair<int64_t, int64_t>> dims;
    for (int dim = 0; dim < ndim(); ++dim) dims.emplace_back(strides[dim], shape[dim]);
    std::sort(dims.begin(), dims.end());
    int64_t covered = item_bytes;
    for (const auto& [stride, size] : dims) {
      if (count && size > 1 && stride < covered) return true;
      covered += (size - 1) * stride;
    }
    return false;
  }

  bool can_be_written_beside(std::initializer_list<Extent> inputs) const { return !may_overlap_itself() && !extent().overlaps(inputs); }

  // Broadcasts it, if it can.
  bool expand(const Sizes& to) {
    if (shape.size() > to.size()) return false;
    shape.insert(shape.begin(), to.size() - shape.size(), 1);
    strides.insert(strides.begin(), to.size() - strides.size(), 0);
    for (int dim = 0; dim < ndim(); ++dim) {
      if (shape[dim] != to[dim] && shape[dim] != 1) return false;
    }
    shape = to;
    return true;
  }

  // Keeps index 0 of a dim, and returns the stride that it had.
  int64_t narrow_to_first(int dim) {
    shape[dim] = 1;
    return std::exchange(strides[dim], 0);
  }
};

// Nothing, for any other tensor or object.
inline std::optional<View> view_of(PyObject* object) {
  const std::optional<DLTensor> tensor = on_cpu(object);
  if (!tensor || tensor->type_code == kDLComplex || tensor->bits % 8 || tensor->lanes != 1) return std::nullopt;
  View view{tensor->data + tensor->byte_offset, tensor->type_code, tensor->bits / 8, count_of(*tensor), dtype_of(*tensor),
            {tensor->shape, tensor->shape + tensor->ndim}, Sizes(tensor->ndim)};
  int64_t dense_stride = 1;
  for (int dim = view.ndim() - 1; dim >= 0; dense_stride *= view.shape[dim--]) {
    view.strides[dim] = view.shape[dim] == 1 ? 0 : view.item_bytes * (tensor->strides ? tensor->strides[dim] : dense_stride);
    if (view.strides[dim] < 0) return std::nullopt;
  }
  return view;
}

inline std::optional<View> floats_of(PyObject* object) {
  std::optional<View> view = view_of(object);
  return view && view->dtype ? view : std::nullopt;
}

// Of a plain tensor, or of nothing for None.
inline Extent extent_of(PyObject* object) {
  const std::optional<View> view = view_of(object);
  return view ? view->extent() : Extent{};
}

// Of views with one shape, in the order of the first one's memory, with dims merged where that is possible. Absent ones are null.
// If a `row` is given, it comes before those dims. Nothing, if too many dims are left.
inline std::optional<Grid> grid_of(const View& out, const View& a, const View* b, std::optional<Grid::Dim> row = std::nullopt) {
  std::vector<Grid::Dim> dims;
  for (int dim = 0; dim < out.ndim(); ++dim) {
    if (out.shape[dim] != 1) dims.push_back({out.shape[dim], {out.strides[dim], a.strides[dim], b ? b->strides[dim] : 0}});
  }
  std::sort(dims.begin(), dims.end(), [](const Grid::Dim& x, const Grid::Dim& y) { return x.strides[0] < y.strides[0]; });
  Grid grid{{out.data, a.data, b ? b->data : nullptr}, row ? 1 : 0, {row.value_or(Grid::Dim{1, {}})}};
  const int first_to_merge = grid.ndim;
  for (const Grid::Dim& dim : dims) {
    Grid::Dim& last = grid.dims[std::max(grid.ndim - 1, 0)];
    bool continues = grid.ndim > first_to_merge;
    for (int operand = 0; operand < 3; ++operand) continues &= dim.strides[operand] == last.size * last.strides[operand];
    if (!continues && grid.ndim == kMaxDims) return std::nullopt;
    if (continues) {
      last.size *= dim.size;
    } else {
      grid.dims[grid.ndim++] = dim;
    }
  }
  grid.ndim = std::max(grid.ndim, 1);
  return grid;
}

}  // namespace sharded::python
