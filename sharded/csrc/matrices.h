// A weight in memory, plain or packed as in kernels/packed.py, and a product with it.
#pragma once

#include "rows.h"

namespace sharded {

enum Code : int { kInt8, kFp8, kInt4, kFp4, kNf4, kPlain };
constexpr const char* kCodeNames[] = {"int8", "fp8", "int4", "fp4", "nf4"};

// Kernels take so many columns at a time, so a block that isn't the last of its row has a multiple of them.
constexpr int kStepColumns = 32;

struct Matrix {
  Code code;
  DType dtype;         // of plain values, or else of the scales
  bool has_exponents;  // as scales, in place of floats
  int64_t rows, columns, row_bytes;
  int64_t block_rows, block_columns, blocks_across;  // a plain matrix is one block
  const char *values, *scales, *zeros;               // the last two may be null

  int64_t first_block(int64_t row) const { return (block_rows < 2 ? row : row / block_rows) * blocks_across; }
};

// A product reads the weight as this many runs of rows. Reading far apart keeps several streams from memory in flight.
constexpr int kStreams = 4;

// out[token][row] = x[token] · weight[row] + bias[row], summed in fp32 and rounded once.
struct Linear {
  Matrix weight;
  DType dtype, out_dtype;  // the first is that of x and the bias
  int64_t tokens;
  const char *x, *bias;  // bias may be null
  char* out;
  int64_t out_stride;  // in bytes, from one token's results to the next one's

  int64_t stream_length() const { return (weight.rows + kStreams - 1) / kStreams; }
};

}  // namespace sharded
