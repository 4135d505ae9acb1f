// One register of fp32 lanes, SHARDED_BITS wide, with its elements in their own order. Included by strided_impl.h.
#include "lanes.h"

constexpr int kWidth = SHARDED_BITS / 32;
constexpr float kInfinity = __builtin_inff();
typedef float Vector __attribute__((vector_size(4 * kWidth)));
typedef uint32_t Bits __attribute__((vector_size(4 * kWidth)));
typedef int32_t Integers __attribute__((vector_size(4 * kWidth)));
typedef uint16_t Narrow __attribute__((vector_size(2 * kWidth)));

SHARDED_INLINE Vector all(float value) { return value - Vector{}; }
SHARDED_INLINE Vector larger(Vector a, Vector b) { return a > b ? a : b; }  // b, if either is NaN
SHARDED_INLINE Vector smaller(Vector a, Vector b) { return a < b ? a : b; }
SHARDED_INLINE Vector magnitude(Vector v) { return (Vector)((Bits)v & 0x7fffffff); }

// A quad is four neighbouring lanes. In each quad, `add_pairs` gives {a0 + a1, a2 + a3, b0 + b1, b2 + b3}.
// `add_quads` does the like with whole quads. `larger_of_quads` makes all quads alike. `differing` has a bit for each lane.
#if SHARDED_BITS == 512
SHARDED_INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
SHARDED_INLINE Vector square_root(Vector v) { return _mm512_sqrt_ps(v); }
SHARDED_INLINE Vector add_pairs(Vector a, Vector b) { return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xdd); }
SHARDED_INLINE Vector add_quads(Vector a, Vector b) { return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xdd); }
SHARDED_INLINE Vector larger_of_quads(Vector v) {
  v = larger(v, _mm512_shuffle_f32x4(v, v, 0x4e));
  return larger(v, _mm512_shuffle_f32x4(v, v, 0xb1));
}
SHARDED_INLINE unsigned differing(Vector a, Vector b) { return _mm512_cmp_ps_mask(a, b, _CMP_NEQ_UQ); }
SHARDED_INLINE Bits extended(Narrow v) { return (Bits)_mm512_cvtepu16_epi32((__m256i)v); }
SHARDED_INLINE Vector from_fp16(Narrow v) { return _mm512_cvtph_ps((__m256i)v); }
SHARDED_INLINE Narrow to_fp16(Vector v) { return (Narrow)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#elif SHARDED_BITS == 256
SHARDED_INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
SHARDED_INLINE Vector square_root(Vector v) { return _mm256_sqrt_ps(v); }
SHARDED_INLINE Vector add_pairs(Vector a, Vector b) { return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd); }
SHARDED_INLINE Vector add_quads(Vector a, Vector b) { return _mm256_permute2f128_ps(a, b, 0x20) + _mm256_permute2f128_ps(a, b, 0x31); }
SHARDED_INLINE Vector larger_of_quads(Vector v) { return larger(v, _mm256_permute2f128_ps(v, v, 1)); }
SHARDED_INLINE unsigned differing(Vector a, Vector b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NEQ_UQ)); }
SHARDED_INLINE Bits extended(Narrow v) { return (Bits)_mm256_cvtepu16_epi32((__m128i)v); }
SHARDED_INLINE Vector from_fp16(Narrow v) { return from_half(v); }
SHARDED_INLINE Narrow to_fp16(Vector v) { return to_half(v); }
#else
SHARDED_INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return a * b + c; }
SHARDED_INLINE Vector square_root(Vector v) {
  return Vector{__builtin_sqrtf(v[0]), __builtin_sqrtf(v[1]), __builtin_sqrtf(v[2]), __builtin_sqrtf(v[3])};
}
SHARDED_INLINE Vector add_pairs(Vector a, Vector b) { return Vector{a[0], a[2], b[0], b[2]} + Vector{a[1], a[3], b[1], b[3]}; }
SHARDED_INLINE Vector add_quads(Vector a, Vector b) { return a + b; }
SHARDED_INLINE Vector larger_of_quads(Vector v) { return v; }
SHARDED_INLINE unsigned differing(Vector a, Vector b) {
  const Integers bits = (a != b) & Integers{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}
SHARDED_INLINE Bits extended(Narrow v) { return __builtin_convertvector(v, Bits); }
inline Vector from_fp16(Narrow v) {
  const Floats wide = from_half(Halves{v[0], v[1], v[2], v[3]});
  return Vector{wide[0], wide[1], wide[2], wide[3]};
}
inline Narrow to_fp16(Vector v) {
  const Halves narrow = to_half(Floats{v[0], v[1], v[2], v[3]});
  return Narrow{narrow[0], narrow[1], narrow[2], narrow[3]};
}
#endif

// Whether one instruction multiplies the two bf16 in each lane. Intel's is no quicker than widening them.
inline bool multiplies_pairs() {
#if SHARDED_BITS == 512
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

template <bool kPairs>
SHARDED_INLINE Vector add_product(Vector a, Vector b, Vector sum) {
#if SHARDED_BITS == 512
  if constexpr (kPairs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // the intrinsic would need one more copy of all kernels
    return sum;
  }
#endif
  return multiply_add(a, b, sum);
}

SHARDED_INLINE Narrow to_bf16(Vector v) {
  const Bits nearest_even = ((Bits)v + 0x7fff + (((Bits)v >> 16) & 1)) >> 16;
  return __builtin_convertvector(v != v ? Bits{} + 0x7fc0 : nearest_even, Narrow);
}

SHARDED_INLINE Vector load_vector(DType dtype, const char* from) {
  if (dtype == kFloat32) return read<Vector>(from);
  return dtype == kBFloat16 ? (Vector)(extended(read<Narrow>(from)) << 16) : from_fp16(read<Narrow>(from));
}

SHARDED_INLINE void store_vector(DType dtype, char* to, Vector v) {
  if (dtype == kFloat32) return write(to, v);
  write(to, dtype == kBFloat16 ? to_bf16(v) : to_fp16(v));
}

SHARDED_INLINE void copy_element(DType dtype, char* to, const char* from) {
  dtype == kFloat32 ? std::memcpy(to, from, 4) : std::memcpy(to, from, 2);
}

__attribute__((noinline)) Vector gather(DType dtype, const char* from, int64_t step, int count) {
  char packed[sizeof(Vector)] = {};
  for (int lane = 0; lane < count; ++lane) copy_element(dtype, packed + lane * element_bytes(dtype), from + lane * step);
  return load_vector(dtype, packed);
}

__attribute__((noinline)) void scatter(DType dtype, char* to, int64_t step, int count, Vector v) {
  char packed[sizeof(Vector)];
  store_vector(dtype, packed, v);
  for (int lane = 0; lane < count; ++lane) copy_element(dtype, to + lane * step, packed + lane * element_bytes(dtype));
}

// Of neighbouring elements. Lanes from `count` on are zero.
SHARDED_INLINE Vector load_first(DType dtype, const char* from, int count) {
  if (count == kWidth) return load_vector(dtype, from);
#if SHARDED_BITS == 512
  if (dtype == kFloat32) return _mm512_maskz_loadu_ps((1u << count) - 1, from);
  const __m256i packed = _mm256_maskz_loadu_epi16((1u << count) - 1, from);
  return load_vector(dtype, reinterpret_cast<const char*>(&packed));
#else
  return gather(dtype, from, element_bytes(dtype), count);
#endif
}

// Of elements that lie `step` bytes apart.
SHARDED_INLINE Vector load_strided(DType dtype, const char* from, int64_t step, int count) {
  return step == element_bytes(dtype) ? load_first(dtype, from, count) : gather(dtype, from, step, count);
}

SHARDED_INLINE void store_strided(DType dtype, char* to, int64_t step, int count, Vector v) {
  count == kWidth && step == element_bytes(dtype) ? store_vector(dtype, to, v) : scatter(dtype, to, step, count, v);
}

SHARDED_INLINE float load_element(DType dtype, const char* from) {
  if (dtype == kFloat32) return read<float>(from);
  const Narrow one = {read<uint16_t>(from)};
  return load_vector(dtype, reinterpret_cast<const char*>(&one))[0];
}

SHARDED_INLINE int lanes_for(int64_t left) { return left < kWidth ? left : kWidth; }

// The coefficients start with that of the highest power.
template <class... Coefficients>
SHARDED_INLINE Vector polynomial(Vector x, float first, Coefficients... others) {
  Vector sum = all(first);
  ((sum = multiply_add(sum, x, all(others))), ...);
  return sum;
}

// Cephes' expf, good to 2 ulp. Below exp(-86) it gives 0, since subnormals are slow and no caller can tell.
SHARDED_INLINE Vector exponential(Vector x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vector clamped = smaller(all(89), larger(all(-86), x));
  const Vector shifted = multiply_add(clamped, all(1.44269504f), all(kRounder)), power = shifted - kRounder;
  const Vector rest = multiply_add(power, all(2.12194440e-4f), multiply_add(power, all(-0.693359375f), clamped));
  const Vector near_one =
      polynomial(rest, 1.9875691500e-4f, 1.3981999507e-3f, 8.3334519073e-3f, 4.1665795894e-2f, 1.6666665459e-1f, 0.5f, 1.f, 1.f);
  const Vector half_scale = (Vector)(((Bits)shifted + 126) << 23);  // 2^128 itself is no float
  return x < -86.f ? Vector{} : (near_one + near_one) * half_scale;
}
