// One kernel serves every norm. threadIdx.y picks a row of the block, and the threads along x take its packs in turn.
//
// A row stays on the chip between the passes over it: in registers, and past those in shared memory. Only what fits
// neither is read again. Options are branches that a whole grid takes alike, which cost little beside the memory.
#include <algorithm>

#include "norm.h"
#include "pack.cuh"

namespace sharded::cuda {

extern __shared__ uint4 shared_memory[];

namespace {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;
constexpr int kLongRowThreads = 512;  // fewer, since each needs more registers
constexpr int kMinBlockThreads = 128;

struct Sums {
  float values, squares;
};

// Each of the two reductions has its own slots, so that neither needs a second barrier. The stash follows them.
struct Scratch {
  Sums of_warp[2][kMaxThreads / kWarp];
};

// A row is normalised as (value - estimate - correction) / sqrt(variance + eps). For RMSNorm the first two are 0.
struct Moments {
  float estimate, correction, variance;
};

SHARDED_DEVICE Sums sum_over_lanes(Sums sums, int lanes) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    sums.values += __shfl_xor_sync(~0u, sums.values, distance);
    sums.squares += __shfl_xor_sync(~0u, sums.squares, distance);
  }
  return sums;
}

// Every thread of the block must call this, and each gets its row's total.
SHARDED_DEVICE Sums sum_over_row(Sums sums, int reduction) {
  if (blockDim.x <= kWarp) return sum_over_lanes(sums, blockDim.x);
  const int warps = blockDim.x / kWarp, lane = threadIdx.x % kWarp;
  Sums* of_warp = reinterpret_cast<Scratch*>(shared_memory)->of_warp[reduction] + threadIdx.y * warps;
  sums = sum_over_lanes(sums, kWarp);
  if (lane == 0) of_warp[threadIdx.x / kWarp] = sums;
  __syncthreads();
  return sum_over_lanes(lane < warps ? of_warp[lane] : Sums{}, kWarp);
}

// One thread's share of one row. Only a long row has packs beyond those in registers.
template <class P, bool kLong, bool kMayAdd>
class Row {
 public:
  using Bits = typename P::Bits;
  using Floats = typename P::Floats;

  // Past the last row a thread has no packs, but still takes part in the reductions.
  SHARDED_DEVICE Row(const Job& job, int64_t index)
      : job_(job), index_(index < job.rows ? index : 0), packs_(index < job.rows ? job.norm.hidden / P::kWidth : 0) {}

  // The first pass. It reads the inputs, writes x + residual, and calls `visit(position, values)` for each pack.
  template <class Visit>
  SHARDED_DEVICE void read(const Visit& visit) {
    if constexpr (kLong) {  // first, while the registers are free
      for (int first = threadIdx.x + held_packs(); first < packs_; first += held_packs()) {
        load_batch(first);
        for_batch(first, [&](int i, int at) {
          if (is_stashed(at)) stash(at) = held_[i];
          visit(at, P::widen(held_[i]));
        });
      }
    }
    load_batch(threadIdx.x);
    for_batch(threadIdx.x, [&](int i, int at) { visit(at, P::widen(held_[i])); });
  }

  // A later pass. A thread meets only packs that it stored itself, so no barrier is needed.
  template <class Visit>
  SHARDED_DEVICE void revisit(const Visit& visit) const {
    for_batch(threadIdx.x, [&](int i, int at) { visit(at, P::widen(held_[i])); });
    if constexpr (kLong) {
      const Bits* source = adds() ? output(job_.total) : input(job_.x, job_.x_stride);
      for (int at = threadIdx.x + held_packs(); at < packs_; at += blockDim.x) {
        visit(at, P::widen(is_stashed(at) ? stash(at) : __ldcg(source + at)));
      }
    }
  }

  SHARDED_DEVICE Bits* output(char* base) const {
    return reinterpret_cast<Bits*>(base) + index_ * (job_.norm.hidden / P::kWidth);
  }

 private:
  SHARDED_DEVICE const Bits* input(const char* base, int64_t stride) const {
    return reinterpret_cast<const Bits*>(base) + index_ * (stride / P::kWidth);
  }

  SHARDED_DEVICE bool adds() const { return kMayAdd && job_.residual; }
  SHARDED_DEVICE int held_packs() const { return P::kHeld * blockDim.x; }
  SHARDED_DEVICE bool is_stashed(int at) const { return at - held_packs() < job_.stashed_packs; }
  SHARDED_DEVICE Bits& stash(int at) const {
    return reinterpret_cast<Bits*>(shared_memory + sizeof(Scratch) / sizeof(uint4))[at - held_packs()];
  }

  template <class Visit>
  SHARDED_DEVICE void for_batch(int first, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < P::kHeld; ++i) {
      const int at = first + i * blockDim.x;
      if (at < packs_) visit(i, at);
    }
  }

  // Every load is issued before any is used, to keep enough bytes in flight.
  SHARDED_DEVICE void load_batch(int first) {
    const Bits* x = input(job_.x, job_.x_stride);
    for_batch(first, [&](int i, int at) { held_[i] = __ldg(x + at); });
    if (!adds()) return;
    const Bits* residual = input(job_.residual, job_.residual_stride);
    Bits addends[P::kHeld] = {};
    for_batch(first, [&](int i, int at) { addends[i] = __ldg(residual + at); });
    for_batch(first, [&](int i, int at) {
      Floats sum = P::widen(held_[i]);
      const Floats addend = P::widen(addends[i]);
#pragma unroll
      for (int j = 0; j < P::kWidth; ++j) sum.at[j] += addend.at[j];
      held_[i] = P::round(sum);  // rounded before it is normalised, as in unfused torch
      output(job_.total)[at] = held_[i];
    });
  }

  const Job& job_;
  const int64_t index_;
  const int packs_;
  Bits held_[P::kHeld] = {};
};

template <class P, class Row>
SHARDED_DEVICE Moments measure(Row& row, const Norm& norm) {
  Sums sums{};
  float estimate = 0;
  const auto accumulate = [&](int, const typename P::Floats& values) {
    Sums of_pack{};
#pragma unroll
    for (int j = 0; j < P::kWidth; ++j) {
      const float deviation = values.at[j] - estimate;
      of_pack.values += deviation, of_pack.squares += deviation * deviation;
    }
    sums.values += of_pack.values, sums.squares += of_pack.squares;
  };
  const float hidden = int(norm.hidden);
  row.read(accumulate);
  sums = sum_over_row(sums, 0);
  if (!norm.centered) return {0, 0, sums.squares / hidden};

  // Variance is taken about a first estimate of the mean, so that a large offset cancels nothing.
  estimate = sums.values / hidden, sums = {};
  row.revisit(accumulate);
  sums = sum_over_row(sums, 1);
  const float correction = sums.values / hidden, variance = sums.squares / hidden - correction * correction;
  return {estimate, correction, variance < 0 ? 0 : variance};
}

// Variance within the parts plus variance between them: no large squares are subtracted.
SHARDED_DEVICE Moments merge_parts(const Job& job, int64_t row) {
  const bool centered = job.norm.centered;
  const auto statistic = [&](int part, int which) { return job.statistics[(part * (1 + centered) + which) * job.rows + row]; };
  Moments merged{};
#pragma unroll 1
  for (int part = 0; centered && part < job.parts; ++part) merged.estimate += job.shares[part] * statistic(part, 0);
#pragma unroll 1
  for (int part = 0; part < job.parts; ++part) {
    if (job.shares[part] == 0) continue;
    const float deviation = centered ? statistic(part, 0) - merged.estimate : 0;
    merged.correction += job.shares[part] * deviation;
    merged.variance += job.shares[part] * (statistic(part, centered) + deviation * deviation);
  }
  merged.variance -= merged.correction * merged.correction;
  if (merged.variance < 0) merged.variance = 0;
  return merged;
}

template <class P>
SHARDED_DEVICE typename P::Bits normalized(typename P::Floats values, int at, const Moments& moments, float scale, const Norm& norm) {
  const auto parameter = [&](const char* base) { return P::widen(__ldg(reinterpret_cast<const typename P::Bits*>(base) + at)); };
#pragma unroll
  for (int j = 0; j < P::kWidth; ++j) values.at[j] = (values.at[j] - moments.estimate) * scale - moments.correction * scale;
  if (norm.weight) {
    const auto weight = parameter(norm.weight);
#pragma unroll
    for (int j = 0; j < P::kWidth; ++j) values.at[j] *= weight.at[j] + norm.weight_offset;
  }
  if (norm.bias) {
    const auto bias = parameter(norm.bias);
#pragma unroll
    for (int j = 0; j < P::kWidth; ++j) values.at[j] += bias.at[j];
  }
  return P::round(values);
}

template <class P, Stage kStage, bool kLong>
__global__ void __launch_bounds__(kLong ? kLongRowThreads : kMaxThreads, 1) norm_kernel(const __grid_constant__ Job job) {
  const int64_t index = int64_t(blockIdx.x) * blockDim.y + threadIdx.y;
  Row<P, kLong, kStage == kWhole> row(job, index);
  Moments moments;
  if constexpr (kStage != kApply) moments = measure<P>(row, job.norm);
  if (index >= job.rows) return;
  if constexpr (kStage == kApply) moments = merge_parts(job, index);

  if constexpr (kStage == kMeasure) {
    if (threadIdx.x != 0) return;
    if (job.norm.centered) job.statistics[index] = moments.estimate + moments.correction;
    job.statistics[job.norm.centered * job.rows + index] = moments.variance;
  } else {
    const float scale = rsqrtf(moments.variance + float(job.norm.eps));
    typename P::Bits* out = row.output(job.out);
    const auto write = [&](int at, const typename P::Floats& values) { out[at] = normalized<P>(values, at, moments, scale, job.norm); };
    kStage == kApply ? row.read(write) : row.revisit(write);
  }
}

template <class P, bool kLong>
auto kernel_for(Stage stage) {
  return stage == kWhole ? norm_kernel<P, kWhole, kLong> : stage == kMeasure ? norm_kernel<P, kMeasure, kLong> : norm_kernel<P, kApply, kLong>;
}

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A power of two within a warp, or whole warps, as `sum_over_row` needs.
int threads_for_row(int64_t packs, int held) {
  constexpr int64_t kCoalesced = 8;  // 16-byte accesses in a cache line
  const int64_t wanted = std::max(divide_up(packs, held), std::min(packs, kCoalesced));
  if (wanted > kMaxThreads) return kLongRowThreads;
  if (wanted > kWarp) return divide_up(wanted, kWarp) * kWarp;
  int threads = 1;
  while (threads < wanted) threads *= 2;
  return threads;
}

template <class P>
cudaError_t launch_packed(Job job, cudaStream_t stream) {
  const int64_t packs = job.norm.hidden / P::kWidth;
  const int threads = threads_for_row(packs, P::kHeld), block_rows = std::max(1, kMinBlockThreads / threads);
  const int64_t blocks = divide_up(job.rows, block_rows), overflow = packs - int64_t(threads) * P::kHeld;
  if (blocks > INT32_MAX || packs > INT32_MAX / 2) return cudaErrorInvalidValue;
  const void* kernel = reinterpret_cast<const void*>(overflow > 0 ? kernel_for<P, true>(job.stage) : kernel_for<P, false>(job.stage));

  job.stashed_packs = 0;
  const bool revisits = job.stage == kWhole || (job.stage == kMeasure && job.norm.centered);
  if (overflow > 0 && revisits) {
    int device, limit;
    if (cudaError_t error = cudaGetDevice(&device)) return error;
    if (cudaError_t error = cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device)) return error;
    // Always the device's limit, so that launches from several threads can't lower it for each other.
    if (cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit)) return error;
    job.stashed_packs = std::min<int64_t>(overflow, (limit - sizeof(Scratch)) / sizeof(typename P::Bits));
  }
  void* arguments[] = {&job};
  const size_t shared_bytes = sizeof(Scratch) + job.stashed_packs * sizeof(typename P::Bits);
  return cudaLaunchKernel(kernel, dim3(blocks), dim3(threads, block_rows), arguments, shared_bytes, stream);
}

template <class T>
cudaError_t launch_typed(const Job& job, cudaStream_t stream) {
  uintptr_t low_bits = (job.norm.hidden | job.x_stride | job.residual_stride) * sizeof(T);
  const char* buffers[] = {job.x, job.residual, job.total, job.out, job.norm.weight, job.norm.bias};
  for (const char* buffer : buffers) low_bits |= reinterpret_cast<uintptr_t>(buffer);
  return low_bits % sizeof(uint4) ? launch_packed<Pack<T, false>>(job, stream) : launch_packed<Pack<T, true>>(job, stream);
}

}  // namespace

cudaError_t launch(DType dtype, const Job& job, cudaStream_t stream) {
  if (job.rows == 0 || job.norm.hidden == 0) return cudaSuccess;  // CUDA refuses an empty grid
  switch (dtype) {
    case kFloat32: return launch_typed<float>(job, stream);
    case kBFloat16: return launch_typed<__nv_bfloat16>(job, stream);
    case kFloat16: return launch_typed<__half>(job, stream);
    default: return cudaErrorInvalidValue;
  }
}

}  // namespace sharded::cuda
