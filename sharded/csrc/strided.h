// Kernels on strided tensors, compiled once for each instruction set. Unlike the row kernels, those differ in rounding.
#pragma once

#include <cstdint>
#include <vector>

#include "matrices.h"

namespace sharded {

constexpr int kMaxDims = 6;

// The elements of an output and up to two inputs of one shape. A row is a run along the first of `dims`.
struct Grid {
  struct Dim {
    int64_t size, strides[3];  // in bytes
  };
  char* data[3];
  int ndim;            // at least 1
  Dim dims[kMaxDims];  // innermost first

  int64_t rows() const {
    int64_t count = 1;
    for (int dim = 1; dim < ndim; ++dim) count *= dims[dim].size;
    return count;
  }
};

// Where a row of a grid starts, in each operand.
class Cursor {
 public:
  Cursor(const Grid& grid, int64_t row) : at{grid.data[0], grid.data[1], grid.data[2]}, grid_(grid) {
    for (int dim = 1; row; row /= grid.dims[dim++].size) move(dim, row % grid.dims[dim].size);
  }

  void next_row() {
    for (int dim = 1; dim < grid_.ndim; ++dim) {
      if (index_[dim] + 1 < grid_.dims[dim].size) return move(dim, 1);
      move(dim, -index_[dim]);
    }
  }

  char* at[3];

 private:
  void move(int dim, int64_t steps) {
    index_[dim] += steps;
    for (int operand = 0; operand < 3; ++operand) at[operand] += steps * grid_.dims[dim].strides[operand];
  }

  const Grid& grid_;
  int64_t index_[kMaxDims] = {};
};

// Those from kAdd on take two operands.
enum Formula : int { kCopy, kNeg, kSquare, kRsqrt, kSigmoid, kTanh, kSilu, kGelu, kGeluTanh, kRelu, kAdd, kSub, kMul, kDiv };
constexpr const char* kFormulaNames[] = {"copy", "neg",       "square", "rsqrt", "sigmoid", "tanh", "silu",
                                         "gelu", "gelu_tanh", "relu",   "add",   "sub",     "mul",  "div"};

struct Pointwise {
  Formula formula;
  DType dtypes[3];
  float number;  // the second input, where the grid has none
  Grid grid;
};

struct Attention {
  // A tensor of [batch, heads, positions, features], or a mask of [batch, heads, queries, keys]. Strides are in bytes.
  struct Operand {
    char* data;
    int64_t batch, head, position;

    char* row(int64_t in_batch, int64_t in_heads, int64_t in_positions) const {
      return data + in_batch * batch + in_heads * head + in_positions * position;
    }
  };
  DType dtype, mask_dtype;
  float scale;
  int64_t group, length;  // the query heads that share a KV head, and the positions of each
  int64_t capacity, key_width, value_width;
  Operand query, key, value, out, mask;  // the mask's data may be null
  int64_t mask_step;                     // from one key to the next

  // Working memory has whole vectors of any instruction set, for whole teams of queries.
  static constexpr int64_t kTeam = 4, kPadding = 16;
  static int64_t padded(int64_t count) { return (count + kPadding - 1) / kPadding * kPadding; }
  int64_t teams() const { return (group * length + kTeam - 1) / kTeam; }
  int64_t floats_of_team() const { return 2 * kPadding + kTeam * (padded(key_width) + padded(value_width)); }
  int64_t scratch_bytes() const { return 4 * (teams() * floats_of_team() + capacity + kPadding); }
};

// Each thread's is shared by all calls, so that it tends to be in the cache.
inline char* scratch_of(int64_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (int64_t(lines.size() * sizeof(Line)) < bytes) lines.resize(bytes / sizeof(Line) + 1);
  return lines.data()->bytes;
}

struct StridedKernels {
  const char* name;
  // Of the elements [first, last), counted along the rows. Arithmetic is in fp32, rounded once.
  void (*pointwise)(const Pointwise&, int64_t first, int64_t last);
  // Of one row of the first input. The output's stride along the row is ignored, as is the formula.
  void (*mean)(const Pointwise&, int64_t row);
  // For all queries of one KV head. `scratch` is aligned to 64 bytes.
  void (*attention)(const Attention&, int64_t batch, int64_t kv_head, char* scratch);
  // For the rows [first, last) of each stream. It rounds differently on each instruction set.
  void (*linear)(const Linear&, int64_t first, int64_t last);
  // Writes the rows [first, last) as floats, one after the other.
  void (*unpack)(const Matrix&, int64_t first, int64_t last, DType, char* out);
};

// The widest that the processor runs, with vectors of at most this many bits. At 128 they are portable.
const StridedKernels* strided_kernels(int most_bits);

}  // namespace sharded
