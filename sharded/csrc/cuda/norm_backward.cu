// The backward of a norm over whole rows. A block takes a run of rows in turn, and a thread keeps to its own columns.
// So each block adds up its rows' terms of the parameters' gradients in a fixed order, with no atomic operation.
#include <algorithm>

#include "norm.h"
#include "pack.cuh"

namespace sharded::cuda {

extern __shared__ uint4 shared_memory[];

namespace {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 512;

// Every thread of the block must call this, and each gets the two totals.
SHARDED_DEVICE float2 sum_over_block(float2 sums) {
  float2* of_warp = reinterpret_cast<float2*>(shared_memory);
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    sums.x += __shfl_xor_sync(~0u, sums.x, distance);
    sums.y += __shfl_xor_sync(~0u, sums.y, distance);
  }
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = sums;
  __syncthreads();
  sums = {0, 0};
  for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp) sums.x += of_warp[warp].x, sums.y += of_warp[warp].y;
  __syncthreads();  // before the next reduction uses the slots
  return sums;
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads) norm_backward_kernel(const __grid_constant__ NormBackward job) {
  const int64_t hidden = job.norm.hidden, first = blockIdx.x * job.rows_in_run;
  const int64_t end = first + job.rows_in_run < job.rows ? first + job.rows_in_run : job.rows;
  const auto read = [](const char* buffer, int64_t at) { return float(reinterpret_cast<const T*>(buffer)[at]); };
  const auto weight = [&](int64_t column) { return job.norm.weight ? read(job.norm.weight, column) + job.norm.weight_offset : 1; };
  const auto means = [&](const auto& terms) {
    float2 sums{0, 0};
    for (int64_t column = threadIdx.x; column < hidden; column += blockDim.x) {
      const float2 term = terms(column);
      sums.x += term.x, sums.y += term.y;
    }
    sums = sum_over_block(sums);
    return float2{sums.x / hidden, sums.y / hidden};
  };

  for (int64_t row = first; row < end; ++row) {
    const auto x = [&](int64_t column) { return read(job.total, row * hidden + column); };
    const auto gradient = [&](int64_t column) { return read(job.of_normed, row * hidden + column); };
    // Variance is taken about a first estimate of the mean, so that a large offset cancels nothing.
    const float estimate = job.norm.centered ? means([&](int64_t column) { return float2{x(column), 0}; }).x : 0;
    const float2 moments = means([&](int64_t column) {
      const float deviation = x(column) - estimate;
      return float2{deviation, deviation * deviation};
    });
    const float correction = job.norm.centered ? moments.x : 0, variance = moments.y - correction * correction;
    const float scale = rsqrtf((variance < 0 ? 0 : variance) + float(job.norm.eps));
    const auto normed = [&](int64_t column) { return (x(column) - estimate - correction) * scale; };
    const float2 pull = means([&](int64_t column) {
      const float weighted = gradient(column) * weight(column);
      return float2{job.norm.centered ? weighted : 0, weighted * normed(column)};
    });

    for (int64_t column = threadIdx.x; column < hidden; column += blockDim.x) {
      const int64_t at = row * hidden + column, term = blockIdx.x * hidden + column;
      const float own = gradient(column), value = normed(column);
      const float through_norm = (own * weight(column) - pull.x - value * pull.y) * scale;
      reinterpret_cast<T*>(job.of_input)[at] = T(job.of_total ? through_norm + read(job.of_total, at) : through_norm);
      if (job.of_weight) job.of_weight[term] = (row == first ? 0 : job.of_weight[term]) + own * value;
      if (job.of_bias) job.of_bias[term] = (row == first ? 0 : job.of_bias[term]) + own;
    }
  }
}

}  // namespace

cudaError_t launch(DType dtype, const NormBackward& job, cudaStream_t stream) {
  if (job.rows == 0 || job.norm.hidden == 0) return cudaSuccess;  // CUDA refuses an empty grid
  if (dtype > kFloat16 || job.runs() > INT32_MAX) return cudaErrorInvalidValue;
  void (*const kernels[])(NormBackward) = {norm_backward_kernel<float>, norm_backward_kernel<__nv_bfloat16>,
                                           norm_backward_kernel<__half>};  // in the order of DType
  const int threads = std::min<int64_t>(kMaxThreads, (job.norm.hidden + kWarp - 1) / kWarp * kWarp);
  void* arguments[] = {const_cast<NormBackward*>(&job)};
  const cudaLaunchConfig_t config{dim3(job.runs()), dim3(threads), kMaxThreads / kWarp * sizeof(float2), stream, nullptr, 0};
  return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernels[dtype]), arguments);
}

}  // namespace sharded::cuda
