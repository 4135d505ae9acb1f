// One kernel template serves every norm. threadIdx.y picks a row of the block, and the threads along x share that row.
//
// A row stays on the chip between the passes over it: in registers, and past those in shared memory. Only what fits
// neither is read again.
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
constexpr int kFewPacks = 1 << 17;  // so few that a large GPU has a thread for each

// What a kernel is compiled for. The RMSNorm of language models has kernels of its own, which need fewer registers and
// instructions. In the others, options are branches that a whole grid takes alike.
enum Kind { kRms, kAddRms, kAnyNorm, kFirstHalf, kSecondHalf };

template <Kind kKind>
struct Options {
  static constexpr bool kIsRms = kKind == kRms || kKind == kAddRms;
  static SHARDED_DEVICE bool adds(const Job& job) { return kKind == kAddRms || (kKind == kAnyNorm && job.residual); }
  static SHARDED_DEVICE bool centers(const Job& job) { return !kIsRms && job.norm.centered; }
  static SHARDED_DEVICE bool scales(const Job& job) { return kIsRms || job.norm.weight; }
  static SHARDED_DEVICE bool shifts(const Job& job) { return !kIsRms && job.norm.bias; }
};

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

SHARDED_DEVICE Sums sum_over_lanes(Sums sums, int lanes, bool with_values) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance >= lanes) continue;
    if (with_values) sums.values += __shfl_xor_sync(~0u, sums.values, distance);
    sums.squares += __shfl_xor_sync(~0u, sums.squares, distance);
  }
  return sums;
}

// Every thread of the block must call this, and each gets its row's total.
SHARDED_DEVICE Sums sum_over_row(Sums sums, int reduction, bool with_values) {
  sums = sum_over_lanes({with_values ? sums.values : 0, sums.squares}, blockDim.x, with_values);
  if (blockDim.x <= kWarp) return sums;
  const int warps = blockDim.x / kWarp, lane = threadIdx.x % kWarp;
  Sums* of_warp = reinterpret_cast<Scratch*>(shared_memory)->of_warp[reduction] + threadIdx.y * warps;
  if (lane == 0) of_warp[threadIdx.x / kWarp] = sums;
  __syncthreads();
  return sum_over_lanes(lane < warps ? of_warp[lane] : Sums{}, kWarp, with_values);
}

// One thread's share of one row. Only a long row has packs beyond those in registers.
//
// A team of threads takes a stretch of the row, so a thread's packs lie a constant distance apart, and one address
// serves them all. Positions count from the thread's first pack.
template <class P, Kind kKind, bool kLong>
class Row {
 public:
  using Bits = typename P::Bits;
  using Floats = typename P::Floats;
  using Has = Options<kKind>;

  // Past the last row a thread has no packs, but still takes part in the reductions.
  SHARDED_DEVICE Row(const Job& job, int64_t index)
      : job_(job),
        index_(index < job.rows ? index : 0),
        first_(threadIdx.x / P::kTeam * P::kTeam * P::kHeld + threadIdx.x % P::kTeam),
        end_(index < job.rows ? int(uint64_t(job.norm.hidden) / P::kWidth) - first_ : 0) {}

  // The first pass. It reads the inputs, writes x + residual, and calls `visit(position, values)` for each pack.
  template <class Visit>
  SHARDED_DEVICE void read(const Visit& visit) {
    if constexpr (kLong) {  // first, while the registers are free
      for (int start = batch_packs(); start < end_; start += batch_packs()) {
        load_batch(start);
        for_batch(start, [&](int i, int at) {
          if (is_stashed(at)) stash(at) = held_[i];
          visit(at, P::widen(held_[i]));
        });
      }
    }
    if (kPreloadsWeight && Has::scales(job_) && end_ > 0) weight_ = parameter(job_.norm.weight, 0);
    load_batch(0);
    for_batch(0, [&](int i, int at) { visit(at, P::widen(held_[i])); });
  }

  // A later pass. A thread meets only packs that it stored itself, so no barrier is needed.
  template <class Visit>
  SHARDED_DEVICE void revisit(const Visit& visit) const {
    for_batch(0, [&](int i, int at) { visit(at, P::widen_again(held_[i], job_.zero)); });
    if constexpr (kLong) {
      const Bits* source = Has::adds(job_) ? output(job_.total) : input(job_.x, job_.x_stride);
      for (int start = batch_packs(); start < end_; start += batch_packs()) {
        for_batch(start, [&](int, int at) { visit(at, P::widen(is_stashed(at) ? stash(at) : __ldcg(source + at))); });
      }
    }
  }

  SHARDED_DEVICE void write_normalized(int at, Floats values, const Moments& moments, float scale) const {
#pragma unroll
    for (int j = 0; j < P::kWidth; ++j) {
      if constexpr (Has::kIsRms) {
        values.at[j] *= scale;
      } else {
        values.at[j] = (values.at[j] - moments.estimate) * scale - moments.correction * scale;
      }
    }
    if (Has::scales(job_)) {
      const Floats weight = P::widen(kPreloadsWeight ? weight_ : parameter(job_.norm.weight, at));
#pragma unroll
      for (int j = 0; j < P::kWidth; ++j) values.at[j] *= weight.at[j] + job_.norm.weight_offset;
    }
    if (Has::shifts(job_)) {
      const Floats bias = P::widen(parameter(job_.norm.bias, at));
#pragma unroll
      for (int j = 0; j < P::kWidth; ++j) values.at[j] += bias.at[j];
    }
    output(job_.out)[at] = P::round(values);
  }

 private:
  // With few rows, the time is that of the trips to memory. This spares the second.
  static constexpr bool kPreloadsWeight = P::kHeld == 1;

  SHARDED_DEVICE const Bits* input(const char* base, int64_t stride) const {
    return reinterpret_cast<const Bits*>(base + index_ * stride * (sizeof(Bits) / P::kWidth)) + first_;
  }
  SHARDED_DEVICE Bits* output(char* base) const { return const_cast<Bits*>(input(base, job_.norm.hidden)); }
  SHARDED_DEVICE Bits parameter(const char* base, int at) const { return __ldca(input(base, 0) + at); }

  SHARDED_DEVICE int batch_packs() const { return P::kHeld * blockDim.x; }
  SHARDED_DEVICE bool is_stashed(int at) const { return first_ + at - batch_packs() < job_.stashed_packs; }
  SHARDED_DEVICE Bits& stash(int at) const {
    return reinterpret_cast<Bits*>(shared_memory + sizeof(Scratch) / sizeof(uint4))[first_ + at - batch_packs()];
  }

  template <class Visit>
  SHARDED_DEVICE void for_batch(int start, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < P::kHeld; ++i) {
      const int at = start + i * P::kTeam;
      if (at < end_) visit(i, at);
    }
  }

  // Every load is issued before any is used, to keep enough bytes in flight. Inputs are not needed again, so they are
  // the first to leave the caches.
  SHARDED_DEVICE void load_batch(int start) {
    const Bits* x = input(job_.x, job_.x_stride);
    for_batch(start, [&](int i, int at) { held_[i] = __ldcs(x + at); });
    if (!Has::adds(job_)) return;
    const Bits* residual = input(job_.residual, job_.residual_stride);
    Bits addends[P::kHeld] = {};
    for_batch(start, [&](int i, int at) { addends[i] = __ldcs(residual + at); });
    for_batch(start, [&](int i, int at) {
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
  const int first_, end_;
  Bits held_[P::kHeld] = {};
  Bits weight_ = {};
};

template <class Row>
SHARDED_DEVICE Moments measure(Row& row, const Job& job) {
  const bool centers = Row::Has::centers(job);
  Sums sums{};
  float estimate = 0;
  const auto accumulate = [&](int, const typename Row::Floats& values) {
    Sums of_pack{};
#pragma unroll
    for (const float value : values.at) {
      const float deviation = value - estimate;
      of_pack.values += deviation, of_pack.squares += deviation * deviation;
    }
    sums.values += of_pack.values, sums.squares += of_pack.squares;
  };
  row.read(accumulate);
  sums = sum_over_row(sums, 0, !Row::Has::kIsRms);
  if (!centers) return {0, 0, sums.squares * job.share_of_element};

  // Variance is taken about a first estimate of the mean, so that a large offset cancels nothing.
  const float hidden = int(job.norm.hidden);
  estimate = sums.values / hidden, sums = {};
  row.revisit(accumulate);
  sums = sum_over_row(sums, 1, true);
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

// From sm_90 on, a kernel is launched while the one before it still runs, which hides the launch's latency. It must
// touch no memory until this returns. So no load is `__ldg`, which the compiler may move ahead of the wait.
SHARDED_DEVICE void follow_the_previous_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Two full blocks fill a multiprocessor, which leaves each thread 32 registers. That is enough without the add.
template <class P, Kind kKind, bool kLong>
constexpr int kResidentBlocks = kKind == kRms && P::kWidth > 1 && !kLong ? 2 : 1;

template <class P, Kind kKind, bool kLong>
__global__ void __launch_bounds__(kLong ? kLongRowThreads : kMaxThreads, kResidentBlocks<P, kKind, kLong>)
    norm_kernel(const __grid_constant__ Job job) {
  const int64_t index = int64_t(blockIdx.x) * blockDim.y + threadIdx.y;
  Row<P, kKind, kLong> row(job, index);
  follow_the_previous_kernel();
  Moments moments;
  if constexpr (kKind != kSecondHalf) moments = measure(row, job);
  if (index >= job.rows) return;
  if constexpr (kKind == kSecondHalf) moments = merge_parts(job, index);

  if constexpr (kKind == kFirstHalf) {
    if (threadIdx.x != 0) return;
    if (job.norm.centered) job.statistics[index] = moments.estimate + moments.correction;
    job.statistics[job.norm.centered * job.rows + index] = moments.variance;
  } else {
    const float scale = rsqrtf(moments.variance + job.eps);
    const auto write = [&](int at, const typename P::Floats& values) { row.write_normalized(at, values, moments, scale); };
    kKind == kSecondHalf ? row.read(write) : row.revisit(write);
  }
}

template <class P, bool kLong>
const void* kernel_for(const Job& job) {
  void (*kernel)(Job) = norm_kernel<P, kAnyNorm, kLong>;
  if (!job.norm.centered && job.norm.weight && !job.norm.bias) {
    kernel = job.residual ? norm_kernel<P, kAddRms, kLong> : norm_kernel<P, kRms, kLong>;
  }
  if constexpr (P::kHeld > 1) {
    if (job.stage == kMeasure) kernel = norm_kernel<P, kFirstHalf, kLong>;
    if (job.stage == kApply) kernel = norm_kernel<P, kSecondHalf, kLong>;
  }
  return reinterpret_cast<const void*>(kernel);
}

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// So many that they hold the whole row: a power of two within a warp, or whole warps, as `sum_over_row` needs.
template <class P>
int64_t threads_for_row(int64_t packs) {
  const int64_t wanted = std::min(packs, divide_up(packs, P::kTeam * P::kHeld) * P::kTeam);
  if (wanted > kWarp) return divide_up(wanted, kWarp) * kWarp;
  int threads = 1;
  while (threads < wanted) threads *= 2;
  return threads;
}

template <class P, bool kLong>
cudaError_t launch_shaped(Job job, int threads, int block_rows, cudaStream_t stream) {
  const int64_t packs = job.norm.hidden / P::kWidth, blocks = divide_up(job.rows, block_rows);
  if (blocks > INT32_MAX || packs > INT32_MAX / 2) return cudaErrorInvalidValue;
  const void* kernel = kernel_for<P, kLong>(job);
  int device, generation;
  if (cudaError_t error = cudaGetDevice(&device)) return error;
  if (cudaError_t error = cudaDeviceGetAttribute(&generation, cudaDevAttrComputeCapabilityMajor, device)) return error;

  job.eps = job.norm.eps, job.share_of_element = 1.0 / job.norm.hidden, job.stashed_packs = job.zero = 0;
  const bool revisits = job.stage == kWhole || (job.stage == kMeasure && job.norm.centered);
  if (kLong && revisits) {
    int limit;
    if (cudaError_t error = cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device)) return error;
    // Always the device's limit, so that launches from several threads can't lower it for each other.
    if (cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit)) return error;
    job.stashed_packs = std::min<int64_t>(packs - threads * P::kHeld, (limit - sizeof(Scratch)) / sizeof(typename P::Bits));
  }
  void* arguments[] = {&job};
  const size_t shared_bytes = sizeof(Scratch) + job.stashed_packs * sizeof(typename P::Bits);
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads, block_rows), shared_bytes, stream, &overlap, generation >= 9};
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

template <class P>
cudaError_t launch_packed(const Job& job, cudaStream_t stream) {
  const int64_t threads = threads_for_row<P>(job.norm.hidden / P::kWidth);
  if constexpr (P::kHeld > 1) {
    if (threads > kMaxThreads) return launch_shaped<P, true>(job, kLongRowThreads, 1, stream);
  }
  return launch_shaped<P, false>(job, threads, std::max<int>(1, kMinBlockThreads / threads), stream);
}

template <class T>
cudaError_t launch_typed(const Job& job, cudaStream_t stream) {
  uintptr_t low_bits = (job.norm.hidden | job.x_stride | job.residual_stride) * sizeof(T);
  const char* buffers[] = {job.x, job.residual, job.total, job.out, job.norm.weight, job.norm.bias};
  for (const char* buffer : buffers) low_bits |= reinterpret_cast<uintptr_t>(buffer);
  if (low_bits % sizeof(uint4)) return launch_packed<Pack<T, false, 8>>(job, stream);
  const int64_t packs = job.norm.hidden * sizeof(T) / sizeof(uint4);
  const bool has_few_rows = job.stage == kWhole && packs <= kMaxThreads && job.rows * packs <= kFewPacks;
  return has_few_rows ? launch_packed<Pack<T, true, 1>>(job, stream) : launch_packed<Pack<T, true, 4>>(job, stream);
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
