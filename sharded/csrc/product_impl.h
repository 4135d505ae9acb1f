// The product for a few tokens. Included after lanes.h, once for each instruction set.
//
// A tile is one row of each stream by several tokens, with one vector of sums for each pair. Every sum is taken in the
// same order, so a result depends neither on its place in the tile nor on the tile's size.

static_assert(kStreams == 4, "`totals` adds four vectors across");

// `totals` has the sum of each stream's lanes in the first four lanes.
#if defined(SHARDED_AVX512)
constexpr int kTileTokens = 4;
SHARDED_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
SHARDED_INLINE Floats totals(const Floats* v) {
  const Floats low = _mm512_shuffle_ps(v[0], v[1], 0x44) + _mm512_shuffle_ps(v[0], v[1], 0xee);
  const Floats high = _mm512_shuffle_ps(v[2], v[3], 0x44) + _mm512_shuffle_ps(v[2], v[3], 0xee);
  const Floats quarters = _mm512_shuffle_ps(low, high, 0x88) + _mm512_shuffle_ps(low, high, 0xdd);
  const Floats halves = quarters + _mm512_maskz_shuffle_f32x4(-1, quarters, quarters, 0x4e);
  return halves + _mm512_maskz_shuffle_f32x4(-1, halves, halves, 0xb1);
}
#elif defined(SHARDED_AVX2)
constexpr int kTileTokens = 2;
SHARDED_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
SHARDED_INLINE Floats totals(const Floats* v) {
  const Floats halves = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
  return halves + _mm256_permute2f128_ps(halves, halves, 1);
}
#else
constexpr int kTileTokens = 1;
SHARDED_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }
SHARDED_INLINE Floats totals(const Floats* v) {
  return Floats{Lanes{v[0], Floats{}}.sum(), Lanes{v[1], Floats{}}.sum(), Lanes{v[2], Floats{}}.sum(), Lanes{v[3], Floats{}}.sum()};
}
#endif

// The rows of one call. Reading rows that lie far apart keeps several streams from memory in flight.
struct Streams {
  int64_t features[kStreams];
  const char* rows[kStreams];
  int64_t ahead, pace;  // where in each row to prefetch next, and how far that moves with each step
};

// The streams' elements of a vector, in the lanes that `totals` uses.
template <class T>
SHARDED_INLINE Floats gather(const char* vector, const Streams& streams) {
  const auto element = [&](int stream) __attribute__((always_inline)) {
    return load<T>(vector, streams.features[stream], 1).a[0];
  };
  return Floats{element(0), element(1), element(2), element(3)};
}

template <class T, class Weight, int kTokens>
SHARDED_INLINE void product_tile(const Linear& op, Streams& streams, int64_t first_token) {
  const int64_t width = op.in_features;
  const char* x = op.x + first_token * width * T::kBytes;
  Floats sums[kTokens][kStreams] = {};
  const auto step = [&](int64_t at, int count) __attribute__((always_inline)) {
    Lanes inputs[kTokens];
#pragma GCC unroll 8
    for (int token = 0; token < kTokens; ++token) inputs[token] = load<T>(x + token * width * T::kBytes, at, count);
#pragma GCC unroll 8
    for (int stream = 0; stream < kStreams; ++stream) {
      // The processor's own prefetcher stops at the end of each page.
      __builtin_prefetch(streams.rows[stream] + streams.ahead);
      if (kLanes * Weight::kBytes > 64) __builtin_prefetch(streams.rows[stream] + streams.ahead + streams.pace / 2);
      const Lanes weights = load<Weight>(streams.rows[stream], at, count);
#pragma GCC unroll 8
      for (int token = 0; token < kTokens; ++token) {
        Floats& sum = sums[token][stream];
        sum = multiply_add(inputs[token].b, weights.b, multiply_add(inputs[token].a, weights.a, sum));
      }
    }
    streams.ahead += streams.pace;
  };
  int64_t at = 0;
  for (; at + kLanes <= width; at += kLanes) step(at, kLanes);
  if (at < width) step(at, int(width - at));

  Floats results[kTokens];
#pragma GCC unroll 8
  for (int token = 0; token < kTokens; ++token) results[token] = totals(sums[token]);
  if (op.scale) {
    const Floats scale = gather<Float32>(op.scale, streams);
    for (Floats& result : results) result *= scale;
  }
  if (op.bias) {
    const Floats bias = gather<T>(op.bias, streams);
    for (Floats& result : results) result += bias;
  }
#pragma GCC unroll 8
  for (int token = 0; token < kTokens; ++token) {
    char rounded[kLanes * T::kBytes], *out = op.out + (first_token + token) * op.out_stride * T::kBytes;
    T::narrow(rounded, Lanes{results[token], Floats{}});
    for (int stream = 0; stream < kStreams; ++stream) {
      std::memcpy(out + streams.features[stream] * T::kBytes, rounded + stream * T::kStep * T::kBytes, T::kBytes);
    }
  }
}

// Whole tiles of kTokens, and then a smaller one for the rest.
template <class T, class Weight, int kTokens>
SHARDED_INLINE void product_tiles(const Linear& op, Streams& streams, int64_t token) {
  for (; token + kTokens <= op.tokens; token += kTokens) product_tile<T, Weight, kTokens>(op, streams, token);
  if constexpr (kTokens > 1) product_tiles<T, Weight, kTokens - 1>(op, streams, token);
}

template <class T, class Weight>
void linear_rows(const Linear& given, int64_t first) {
  constexpr int64_t kPrefetchBytes = 2048, kStepBytes = kLanes * Weight::kBytes;
  const Linear op = given;  // a copy, which stores to `out` can't change
  const int64_t row_bytes = op.in_features * Weight::kBytes;
  Streams streams;
  for (int stream = 0; stream < kStreams; ++stream) {
    const int64_t feature = first + stream * op.stream_length();
    streams.features[stream] = feature < op.out_features ? feature : first;  // past the end, the first is done again
    streams.rows[stream] = op.weight + streams.features[stream] * row_bytes;
  }
  streams.ahead = kPrefetchBytes, streams.pace = kStepBytes;
  if (op.tokens > kTileTokens) {
    // The tiles share the fetching of the next row, so that memory stays busy while the later ones read from the cache.
    const uint32_t tiles = (op.tokens + kTileTokens - 1) / kTileTokens;
    streams.ahead += row_bytes - row_bytes / tiles, streams.pace = (kStepBytes + tiles - 1) / tiles;
  }
  product_tiles<T, Weight, kTileTokens>(op, streams, 0);
}

template <class T>
void linear_in(const Linear& op, int64_t first) {
  op.scale ? linear_rows<T, Int8<T>>(op, first) : linear_rows<T, T>(op, first);
}

void linear(DType dtype, const Linear& op, int64_t first) {
  if (dtype == kFloat32) return linear_in<Float32>(op, first);
  if (dtype == kBFloat16) return linear_in<BFloat16>(op, first);
  linear_in<Float16>(op, first);
}
