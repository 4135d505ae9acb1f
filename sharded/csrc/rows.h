// Arithmetic on contiguous rows, compiled once for each instruction set.
#pragma once

#include <algorithm>
#include <cstdint>

namespace sharded {

// The numbering is shared with kernels/native.py. Only sums take kFloat64 and kInt64.
enum DType : int { kFloat32, kBFloat16, kFloat16, kFloat64, kInt64 };

constexpr int64_t element_bytes(DType dtype) { return dtype == kFloat32 ? 4 : dtype <= kFloat16 ? 2 : 8; }

struct Norm {
  bool centered;  // LayerNorm; otherwise RMSNorm
  int64_t hidden;
  double eps;
  const char* weight;  // may be null
  const char* bias;    // may be null
  float weight_offset;  // added to the weight, in fp32
};

// Its buffers are contiguous, and each `of_` is a gradient. The parameters' get one row of terms for each run of rows.
struct NormBackward {
  Norm norm;
  int64_t rows, rows_in_run;
  const char *total, *of_normed, *of_total;  // the last may be null
  char* of_input;
  float *of_weight, *of_bias;  // either may be null

  int64_t runs() const { return (rows + rows_in_run - 1) / rows_in_run; }
};

struct RowKernels {
  // out = sources[0] + sources[1] + ..., in that order, in fp32 or wider, rounded once.
  void (*sum)(DType, const char* const* sources, int count, int64_t offset_bytes, int64_t elements, char* out);
  // With a residual, total = x + residual and out = norm(total); total may be x. Without, out = norm(x).
  void (*norm)(DType, const Norm&, const char* x, const char* residual, char* total, char* out);
  void (*norm_backward)(DType, const NormBackward&, int64_t run);
};

const RowKernels* portable_kernels();
const RowKernels* avx2_kernels();  // null where the processor or the build lacks AVX2 or FMA

template <class Body>
void for_each_row(int64_t rows, int64_t hidden, int threads, const Body& body) {
  constexpr int64_t kElementsPerThread = 16384;  // less work than this costs more to hand out than to do
  if (threads < 2 || rows < 2 || rows * hidden < 2 * kElementsPerThread) {
    for (int64_t row = 0; row < rows; ++row) body(row);
    return;
  }
  // The team keeps torch's size, since OpenMP rebuilds its pool whenever the size changes.
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t row = 0; row < rows; ++row) body(row);
}

}  // namespace sharded
