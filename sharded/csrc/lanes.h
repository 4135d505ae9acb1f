// Two vectors of fp32 lanes, and conversions to and from the storage types. Included inside an unnamed
// namespace, once for each instruction set, so that no AVX2 copy can stand in for a portable one.

constexpr int kLanes = 16;
typedef float Floats __attribute__((vector_size(2 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(2 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(kLanes)));

#define SHARDED_INLINE __attribute__((always_inline)) inline

// Which element lies in which lane is up to the storage type, except that the first lies in a[0].
struct Lanes {
  Floats a, b;

  SHARDED_INLINE Lanes operator+(Lanes other) const { return {a + other.a, b + other.b}; }
  SHARDED_INLINE Lanes operator*(Lanes other) const { return {a * other.a, b * other.b}; }
  SHARDED_INLINE Lanes operator+(float other) const { return {a + other, b + other}; }
  SHARDED_INLINE Lanes operator-(float other) const { return {a - other, b - other}; }
  SHARDED_INLINE Lanes operator*(float other) const { return {a * other, b * other}; }

  SHARDED_INLINE float sum() const {
    const Floats v = a + b;
    return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
  }
};

SHARDED_INLINE Words select(Words mask, Words yes, Words no) { return (mask & yes) | (~mask & no); }

// Loads straight into a register. No alignment is needed.
template <class Vector>
SHARDED_INLINE Vector read(const char* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class Vector>
SHARDED_INLINE void write(char* to, Vector v) {
  std::memcpy(to, &v, sizeof v);
}

// Each `narrow` returns what it stored, which is its argument after rounding.

struct Float32 {
  static constexpr int64_t kBytes = 4, kStep = 1;  // kStep: between the elements in neighbouring lanes
  static SHARDED_INLINE Lanes widen(const char* from) { return {read<Floats>(from), read<Floats>(from + sizeof(Floats))}; }
  static SHARDED_INLINE Lanes narrow(char* to, Lanes v) {
    write(to, v.a), write(to + sizeof(Floats), v.b);
    return v;
  }
};

// Even elements lie in a and odd ones in b, so that nothing is shuffled between lanes. This is for little-endian hosts.
struct BFloat16 {
  static constexpr int64_t kBytes = 2, kStep = 2;
  static SHARDED_INLINE Lanes widen(const char* from) {
    const Words pairs = read<Words>(from);
    return {(Floats)(pairs << 16), (Floats)(pairs & 0xffff0000)};
  }
  // To nearest even. A NaN stays one: it comes from bf16 operands, so its low bits are zero and nothing carries.
  static SHARDED_INLINE Words nudged(Floats v) { return (Words)v + 0x7fff + (((Words)v >> 16) & 1); }
  static SHARDED_INLINE Lanes narrow(char* to, Lanes v) {
    const Words even = nudged(v.a), odd = nudged(v.b) & 0xffff0000;
    write(to, (even >> 16) | odd);
    return {(Floats)(even & 0xffff0000), (Floats)odd};
  }
};

#ifdef SHARDED_AVX2
SHARDED_INLINE Floats from_half(Halves v) { return (Floats)_mm256_cvtph_ps((__m128i)v); }
SHARDED_INLINE Halves to_half(Floats v) { return (Halves)_mm256_cvtps_ph((__m256)v, _MM_FROUND_TO_NEAREST_INT); }
#else
SHARDED_INLINE Floats from_half(Halves v) {
  Words bits = __builtin_convertvector(v, Words);
  Words magnitude = bits & 0x7fff;
  // Multiplying moves the exponent's bias from 15 to 127, for subnormals too.
  Words finite = (Words)((Floats)(magnitude << 13) * 0x1p112f);
  Words widened = select((Words)(magnitude >= 0x7c00), (magnitude << 13) | 0x7f800000, finite);
  return (Floats)(widened | ((bits & 0x8000) << 16));
}
SHARDED_INLINE Halves to_half(Floats v) {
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

struct Float16 {
  static constexpr int64_t kBytes = 2, kStep = 1;
  static SHARDED_INLINE Lanes widen(const char* from) { return {from_half(read<Halves>(from)), from_half(read<Halves>(from + sizeof(Halves)))}; }
  static SHARDED_INLINE Lanes narrow(char* to, Lanes v) {
    const Halves a = to_half(v.a), b = to_half(v.b);
    write(to, a), write(to + sizeof(Halves), b);
    return {from_half(a), from_half(b)};
  }
};

// Elements from `count` on are zero.
template <class T>
SHARDED_INLINE Lanes load(const char* row, int64_t at, int count) {
  if (count == kLanes) return T::widen(row + at * T::kBytes);
  char padded[kLanes * T::kBytes] = {};
  std::memcpy(padded, row + at * T::kBytes, count * T::kBytes);
  return T::widen(padded);
}

template <class T>
SHARDED_INLINE Lanes store(char* row, int64_t at, int count, Lanes values) {
  if (count == kLanes) return T::narrow(row + at * T::kBytes, values);
  char padded[kLanes * T::kBytes];
  values = T::narrow(padded, values);
  std::memcpy(row + at * T::kBytes, padded, count * T::kBytes);
  return values;
}

template <class T>
SHARDED_INLINE Lanes first_elements(Lanes v, int count) {
  if (count == kLanes) return v;
  const Words in_a = Words{0, 1, 2, 3, 4, 5, 6, 7} * uint32_t(T::kStep), in_b = in_a + (T::kStep == 1 ? 8u : 1u);
  return {(Floats)((Words)v.a & (Words)(in_a < uint32_t(count))), (Floats)((Words)v.b & (Words)(in_b < uint32_t(count)))};
}
