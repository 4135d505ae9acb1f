// RMSNorm and LayerNorm on CUDA.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "../rows.h"

namespace sharded::cuda {

// The numbering is shared with kernels/cuda.py. A row that is split across ranks takes the last two in turn.
enum Stage : int { kWhole, kMeasure, kApply };

constexpr int kMaxParts = 64;

// Strides count elements. Outputs are contiguous, and overlap no input.
struct Job {
  Stage stage;
  Norm norm;
  int64_t rows;
  const char* x;
  int64_t x_stride;
  const char* residual;  // may be null
  int64_t residual_stride;
  char* total;  // x + residual, if there is a residual
  char* out;
  // kMeasure writes [mean, variance][rows], or [mean square][rows]. kApply reads one such array for each part.
  float* statistics;
  int parts;
  float shares[kMaxParts];  // of the whole row, that each part holds

  // `launch` sets the rest.
  int stashed_packs;  // how many packs of a long row wait in shared memory
  float eps, share_of_element;
  unsigned zero;  // see `Pack::widen_again`
};

// Each enqueues one kernel on the current device. It neither allocates nor waits.
cudaError_t launch(DType dtype, const Job& job, cudaStream_t stream);
cudaError_t launch(DType dtype, const NormBackward& job, cudaStream_t stream);

}  // namespace sharded::cuda
