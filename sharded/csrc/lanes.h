// Eight fp32 lanes, and conversions to and from the storage types. Included inside an unnamed
// namespace, once for each instruction set, so that no AVX2 copy can stand in for a portable one.

constexpr int kLanes = 8;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

#define SHARDED_INLINE __attribute__((always_inline)) inline

SHARDED_INLINE Words select(Words mask, Words yes, Words no) { return (mask & yes) | (~mask & no); }

struct Float32 {
  using Stored = Floats;
  static SHARDED_INLINE Floats widen(Stored v) { return v; }
  static SHARDED_INLINE Stored narrow(Floats v) { return v; }
};

struct BFloat16 {
  using Stored = Halves;
#ifdef SHARDED_AVX2
  static SHARDED_INLINE Words extend(Halves v) { return (Words)_mm256_cvtepu16_epi32((__m128i)v); }
  static SHARDED_INLINE Halves shorten(Words v) {
    return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  }
#else
  static SHARDED_INLINE Words extend(Halves v) { return __builtin_convertvector(v, Words); }
  static SHARDED_INLINE Halves shorten(Words v) { return __builtin_convertvector(v, Halves); }
#endif
  static SHARDED_INLINE Floats widen(Stored v) { return (Floats)(extend(v) << 16); }
  static SHARDED_INLINE Stored narrow(Floats v) {
    Words bits = (Words)v;
    Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    // Rounding could carry a NaN's payload into its sign.
    return shorten(select((Words)(v != v), Words{} + 0x7fc0, nearest_even));
  }
};

struct Float16 {
  using Stored = Halves;
#ifdef SHARDED_AVX2
  static SHARDED_INLINE Floats widen(Stored v) { return (Floats)_mm256_cvtph_ps((__m128i)v); }
  static SHARDED_INLINE Stored narrow(Floats v) { return (Stored)_mm256_cvtps_ph((__m256)v, _MM_FROUND_TO_NEAREST_INT); }
#else
  static SHARDED_INLINE Floats widen(Stored v) {
    Words bits = __builtin_convertvector(v, Words);
    Words magnitude = bits & 0x7fff;
    // Multiplying moves the exponent's bias from 15 to 127, for subnormals too.
    Words finite = (Words)((Floats)(magnitude << 13) * 0x1p112f);
    Words widened = select((Words)(magnitude >= 0x7c00), (magnitude << 13) | 0x7f800000, finite);
    return (Floats)(widened | ((bits & 0x8000) << 16));
  }
  static SHARDED_INLINE Stored narrow(Floats v) {
    Words bits = (Words)v & 0x7fffffff;
    Floats magnitude = (Floats)bits;
    Words normal = (bits - (112u << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
    // Floats next to 0.5 are as far apart as fp16's subnormals, so adding it does the rounding.
    Words subnormal = (Words)(magnitude + 0.5f) - 0x3f000000;
    Words narrowed = select((Words)(magnitude < 0x1p-14f), subnormal, normal);
    narrowed = select((Words)(magnitude >= 0x1p16f), Words{} + 0x7c00, narrowed);
    narrowed = select((Words)(v != v), Words{} + 0x7e00, narrowed);
    return __builtin_convertvector(narrowed | (((Words)v >> 16) & 0x8000), Halves);
  }
#endif
};

template <class T>
constexpr int64_t kBytes = sizeof(typename T::Stored) / kLanes;

// Lanes from `count` on are zero. No alignment is needed.
template <class T>
SHARDED_INLINE Floats load(const char* row, int64_t at, int count) {
  typename T::Stored stored = {};
  std::memcpy(&stored, row + at * kBytes<T>, count * kBytes<T>);
  return T::widen(stored);
}

// Returns what was stored, which is `values` after rounding.
template <class T>
SHARDED_INLINE Floats store(char* row, int64_t at, int count, Floats values) {
  typename T::Stored stored = T::narrow(values);
  std::memcpy(row + at * kBytes<T>, &stored, count * kBytes<T>);
  return T::widen(stored);
}

SHARDED_INLINE Floats first_lanes(Floats values, int count) {
  if (count == kLanes) return values;
  return (Floats)((Words)values & (Words)(Words{0, 1, 2, 3, 4, 5, 6, 7} < (uint32_t)count));
}

SHARDED_INLINE float add_lanes(Floats values) {
  return ((values[0] + values[4]) + (values[2] + values[6])) + ((values[1] + values[5]) + (values[3] + values[7]));
}
