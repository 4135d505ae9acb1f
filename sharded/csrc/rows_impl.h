// The bodies of RowKernels. Included like lanes.h.
#include "lanes.h"

#define SHARDED_VISITOR(...) [&](int64_t at, int count) __attribute__((always_inline)) __VA_ARGS__

template <class Visit>
SHARDED_INLINE void sweep(int64_t elements, const Visit& visit) {
  int64_t at = 0;
  for (; at + kLanes <= elements; at += kLanes) visit(at, kLanes);
  if (at < elements) visit(at, int(elements - at));
}

struct Moments {
  double mean, mean_square;
};

// Of the lanes that `visit` returns. Blocks are totalled in fp64, so that long rows lose no accuracy.
template <bool kMean, class Visit>
SHARDED_INLINE Moments moments(int64_t elements, const Visit& visit) {
  constexpr int64_t kBlock = 1024;
  double sum = 0, squares = 0;
  for (int64_t at = 0; at < elements;) {
    const int64_t end = elements - at > kBlock ? at + kBlock : elements;
    Lanes block_sum = {}, block_squares = {};
    const auto add = [&](Lanes v) __attribute__((always_inline)) {
      block_sum = block_sum + v;
      block_squares = block_squares + v * v;
    };
    for (; at + kLanes <= end; at += kLanes) add(visit(at, kLanes));
    if (at < end) add(visit(at, int(end - at)));
    at = end;
    if (kMean) sum += block_sum.sum();
    squares += block_squares.sum();
  }
  return {sum / elements, squares / elements};
}

// A row is normalised as (value - estimate - correction) * scale. For RMSNorm the first two are 0.
struct Scaling {
  float estimate, correction, scale;
};

// `m` has the row's moments about zero.
template <class T, bool kCentered>
SHARDED_INLINE Scaling scaling(const Norm& norm, const char* row, Moments m) {
  // Where the mean is large beside the spread, squares about zero would cancel, so they are taken again about it.
  float estimate = 0;
  if (kCentered && !(m.mean * m.mean < m.mean_square / 2 && m.mean_square < __builtin_inf())) {
    estimate = m.mean;
    m = moments<true>(norm.hidden, SHARDED_VISITOR({ return first_elements<T>(load<T>(row, at, count) - estimate, count); }));
  }
  const double variance = m.mean_square - m.mean * m.mean;
  return {estimate, float(m.mean), float(1 / __builtin_sqrt((variance < 0 ? 0 : variance) + norm.eps))};
}

template <class T, bool kCentered, bool kWeight, bool kBias>
void norm_row(const Norm& norm, const char* x, const char* residual, char* total, char* out) {
  const int64_t hidden = norm.hidden, row_bytes = hidden * T::kBytes;
  const char *weight = norm.weight, *bias = norm.bias, *row = residual ? total : x;
  // The sum is rounded to the storage type before it is normalised, as in unfused torch.
  auto add = SHARDED_VISITOR({
    __builtin_prefetch(out + at * T::kBytes, 1);
    return store<T>(total, at, count, load<T>(x, at, count) + load<T>(residual, at, count));
  });
  auto alone = SHARDED_VISITOR({ return load<T>(x, at, count); });
  const Moments m = residual ? moments<kCentered>(hidden, add) : moments<kCentered>(hidden, alone);

  const Scaling s = scaling<T, kCentered>(norm, row, m);
  const float estimate = s.estimate, correction = s.correction, scale = s.scale, weight_offset = norm.weight_offset;

  // Each pass fetches what the next will need, so that memory is never idle. Past the last row that is harmless.
  const char* next_x = x + row_bytes;
  const char* next_residual = residual ? residual + row_bytes : next_x;
  sweep(hidden, SHARDED_VISITOR({
    __builtin_prefetch(next_x + at * T::kBytes, 0, 2);
    __builtin_prefetch(next_residual + at * T::kBytes, 0, 2);
    Lanes v = load<T>(row, at, count);
    if (kCentered) v = v - estimate - correction;
    v = v * scale;
    if (kWeight) v = v * (load<T>(weight, at, count) + weight_offset);
    if (kBias) v = v + load<T>(bias, at, count);
    store<T>(out, at, count, v);
  }));
}

template <class T, bool... kKnown>
void norm_row_with(const Norm& norm, const char* x, const char* residual, char* total, char* out) {
  if constexpr (sizeof...(kKnown) == 3) {
    norm_row<T, kKnown...>(norm, x, residual, total, out);
  } else {
    const bool flags[] = {norm.centered, norm.weight != nullptr, norm.bias != nullptr};
    (flags[sizeof...(kKnown)] ? norm_row_with<T, kKnown..., true> : norm_row_with<T, kKnown..., false>)(norm, x, residual, total, out);
  }
}

void norm(DType dtype, const Norm& norm, const char* x, const char* residual, char* total, char* out) {
  if (dtype == kFloat32) return norm_row_with<Float32>(norm, x, residual, total, out);
  if (dtype == kBFloat16) return norm_row_with<BFloat16>(norm, x, residual, total, out);
  norm_row_with<Float16>(norm, x, residual, total, out);
}

// Adds lanes to a row of fp32 sums, which has its elements in their own order whatever order T has them in.
template <class T>
SHARDED_INLINE void accumulate(float* sums, int64_t at, int count, Lanes v) {
  if constexpr (T::kStep == 2) {
    v = {Floats{v.a[0], v.b[0], v.a[1], v.b[1], v.a[2], v.b[2], v.a[3], v.b[3]},
         Floats{v.a[4], v.b[4], v.a[5], v.b[5], v.a[6], v.b[6], v.a[7], v.b[7]}};
  }
  char* row = reinterpret_cast<char*>(sums);
  store<Float32>(row, at, count, load<Float32>(row, at, count) + v);
}

template <class T, bool kCentered>
void norm_backward_row(const NormBackward& job, int64_t row, float* of_weight, float* of_bias) {
  const Norm& norm = job.norm;
  const int64_t hidden = norm.hidden, offset = row * hidden * T::kBytes;
  const char *x = job.total + offset, *gradient = job.of_normed + offset;
  const Scaling s = scaling<T, kCentered>(norm, x, moments<kCentered>(hidden, SHARDED_VISITOR({ return load<T>(x, at, count); })));
  const auto normed = SHARDED_VISITOR({ return (load<T>(x, at, count) - s.estimate - s.correction) * s.scale; });
  const auto weighted = SHARDED_VISITOR({
    const Lanes v = load<T>(gradient, at, count);
    return norm.weight ? v * (load<T>(norm.weight, at, count) + norm.weight_offset) : v;
  });
  const float mean = kCentered ? moments<true>(hidden, weighted).mean : 0;
  const float along_row = moments<true>(hidden, SHARDED_VISITOR({
    return first_elements<T>(weighted(at, count) * normed(at, count), count);
  })).mean;
  sweep(hidden, SHARDED_VISITOR({
    const Lanes value = normed(at, count), own = load<T>(gradient, at, count);
    Lanes v = (weighted(at, count) - mean + value * -along_row) * s.scale;
    if (job.of_total) v = v + load<T>(job.of_total + offset, at, count);
    store<T>(job.of_input + offset, at, count, v);
    if (of_weight) accumulate<T>(of_weight, at, count, own * value);
    if (of_bias) accumulate<T>(of_bias, at, count, own);
  }));
}

template <class T>
void norm_backward_run(const NormBackward& job, int64_t run) {
  const auto zeroed = [&](float* terms) {
    return terms ? static_cast<float*>(std::memset(terms + run * job.norm.hidden, 0, job.norm.hidden * sizeof(float))) : nullptr;
  };
  float *of_weight = zeroed(job.of_weight), *of_bias = zeroed(job.of_bias);
  for (int64_t row = run * job.rows_in_run; row < (run + 1) * job.rows_in_run && row < job.rows; ++row) {
    (job.norm.centered ? norm_backward_row<T, true> : norm_backward_row<T, false>)(job, row, of_weight, of_bias);
  }
}

void norm_backward(DType dtype, const NormBackward& job, int64_t run) {
  if (dtype == kFloat32) return norm_backward_run<Float32>(job, run);
  if (dtype == kBFloat16) return norm_backward_run<BFloat16>(job, run);
  norm_backward_run<Float16>(job, run);
}

template <class T>
void sum_in_fp32(const char* const* sources, int ranks, int64_t offset, int64_t elements, char* out) {
  const char* first = sources[0] + offset;
  sweep(elements, SHARDED_VISITOR({
    Lanes total = load<T>(first, at, count);
    for (int rank = 1; rank < ranks; ++rank) total = total + load<T>(sources[rank] + offset, at, count);
    store<T>(out, at, count, total);
  }));
}

template <class T>
void sum_wide(const char* const* sources, int ranks, int64_t offset, int64_t elements, char* out) {
  std::memcpy(out, sources[0] + offset, elements * sizeof(T));
  for (int rank = 1; rank < ranks; ++rank) {
    const T* addend = reinterpret_cast<const T*>(sources[rank] + offset);
    for (int64_t at = 0; at < elements; ++at) reinterpret_cast<T*>(out)[at] += addend[at];
  }
}

void sum(DType dtype, const char* const* sources, int ranks, int64_t offset, int64_t elements, char* out) {
  switch (dtype) {
    case kFloat32: return sum_in_fp32<Float32>(sources, ranks, offset, elements, out);
    case kBFloat16: return sum_in_fp32<BFloat16>(sources, ranks, offset, elements, out);
    case kFloat16: return sum_in_fp32<Float16>(sources, ranks, offset, elements, out);
    case kFloat64: return sum_wide<double>(sources, ranks, offset, elements, out);
    case kInt64: return sum_wide<uint64_t>(sources, ranks, offset, elements, out);  // unsigned, so overflow wraps
  }
}
