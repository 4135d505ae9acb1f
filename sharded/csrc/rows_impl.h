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
template <bool kMean, bool kSquares, class Visit>
SHARDED_INLINE Moments moments(int64_t elements, const Visit& visit) {
  constexpr int64_t kBlock = 1024;
  double sum = 0, squares = 0;
  for (int64_t at = 0; at < elements;) {
    const int64_t end = elements - at > kBlock ? at + kBlock : elements;
    Floats block_sum = {}, block_squares = {};
    for (; at + 2 * kLanes <= end; at += 2 * kLanes) {
      Floats a = visit(at, kLanes), b = visit(at + kLanes, kLanes);
      block_sum += a + b;
      block_squares += a * a + b * b;
    }
    for (; at < end; at += kLanes) {
      Floats a = at + kLanes <= end ? visit(at, kLanes) : visit(at, int(end - at));
      block_sum += a;
      block_squares += a * a;
    }
    if (kMean) sum += add_lanes(block_sum);
    if (kSquares) squares += add_lanes(block_squares);
  }
  return {sum / elements, squares / elements};
}

template <class T, bool kCentered>
void norm_row(const Norm& norm, const char* x, const char* residual, char* total, char* out) {
  const int64_t hidden = norm.hidden;
  const char *weight = norm.weight, *bias = norm.bias, *row = residual ? total : x;
  // The sum is rounded to the storage type before it is normalised, as in unfused torch.
  auto add = SHARDED_VISITOR({
    return store<T>(total, at, count, load<T>(x, at, count) + load<T>(residual, at, count));
  });
  auto read = SHARDED_VISITOR({ return load<T>(x, at, count); });
  Moments m = residual ? moments<kCentered, !kCentered>(hidden, add) : moments<kCentered, !kCentered>(hidden, read);

  // Variance is taken about a first estimate of the mean, so that a large offset cancels nothing.
  const float estimate = m.mean;
  if (kCentered) {
    m = moments<true, true>(hidden, SHARDED_VISITOR({ return first_lanes(load<T>(row, at, count) - estimate, count); }));
  }
  const double variance = m.mean_square - m.mean * m.mean;
  const float weight_offset = norm.weight_offset;
  const float correction = m.mean, scale = 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + norm.eps);

  sweep(hidden, SHARDED_VISITOR({
    Floats v = load<T>(row, at, count);
    if (kCentered) v = v - estimate - correction;
    v *= scale;
    if (weight) v *= load<T>(weight, at, count) + weight_offset;
    if (bias) v += load<T>(bias, at, count);
    store<T>(out, at, count, v);
  }));
}

template <class T>
void norm_row(const Norm& norm, const char* x, const char* residual, char* total, char* out) {
  (norm.centered ? norm_row<T, true> : norm_row<T, false>)(norm, x, residual, total, out);
}

void norm(DType dtype, const Norm& norm, const char* x, const char* residual, char* total, char* out) {
  if (dtype == kFloat32) return norm_row<Float32>(norm, x, residual, total, out);
  if (dtype == kBFloat16) return norm_row<BFloat16>(norm, x, residual, total, out);
  norm_row<Float16>(norm, x, residual, total, out);
}

template <class T>
void sum_in_fp32(const char* const* sources, int ranks, int64_t offset, int64_t elements, char* out) {
  const char* first = sources[0] + offset;
  sweep(elements, SHARDED_VISITOR({
    Floats total = load<T>(first, at, count);
    for (int rank = 1; rank < ranks; ++rank) total += load<T>(sources[rank] + offset, at, count);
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

// Reading rows that lie far apart keeps several streams from memory in flight: nearly twice as fast as one.
template <class T>
void linear_rows(const Linear& op, int64_t first) {
  const int64_t row_bytes = op.in_features * kBytes<T>;
  int64_t features[kStreams];
  const char* rows[kStreams];
  for (int stream = 0; stream < kStreams; ++stream) {
    const int64_t feature = first + stream * op.stream_length();
    features[stream] = feature < op.out_features ? feature : first;  // past the end, the first is done again
    rows[stream] = op.weight + features[stream] * row_bytes;
  }
  for (int64_t token = 0; token < op.tokens; ++token) {
    Floats sums[kStreams] = {};
    sweep(op.in_features, SHARDED_VISITOR({
      const Floats x = load<T>(op.x + token * row_bytes, at, count);
      for (int stream = 0; stream < kStreams; ++stream) sums[stream] += x * load<T>(rows[stream], at, count);
    }));
    for (int stream = 0; stream < kStreams; ++stream) {
      Floats out = {add_lanes(sums[stream])};
      if (op.bias) out += load<T>(op.bias, features[stream], 1);
      store<T>(op.out, token * op.out_features + features[stream], 1, out);
    }
  }
}

void linear(DType dtype, const Linear& op, int64_t first) {
  if (dtype == kFloat32) return linear_rows<Float32>(op, first);
  if (dtype == kBFloat16) return linear_rows<BFloat16>(op, first);
  linear_rows<Float16>(op, first);
}
