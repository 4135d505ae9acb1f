// Reads the rows of a Matrix as vectors of fp32. Included by strided_impl.h.
//
// A format has `kBits` for each element, and `levels(step, vector)` gives one vector of the step at that address.

#define SHARDED_LAMBDA __attribute__((always_inline))

constexpr int kStepVectors = kStepColumns / kWidth;
typedef int16_t Shorts __attribute__((vector_size(4 * kWidth)));

// As in kernels/packed.py.
constexpr float kFp4Levels[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.f, -0.5, -1, -1.5, -2, -3, -4, -6};
constexpr float kNf4Levels[] = {-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
                                -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
                                0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
                                0.7229568362236023, 1.0};

SHARDED_INLINE Vector vector_at(const float* from) { return read<Vector>(reinterpret_cast<const char*>(from)); }

// `nibbles` has a code in the low four bits of each lane, and `looked_up` ignores the other bits.
#if SHARDED_BITS == 512
SHARDED_INLINE Integers bytes_as_integers(const char* from) { return (Integers)_mm512_cvtepi8_epi32(read<__m128i>(from)); }
SHARDED_INLINE Shorts bytes_as_shorts(const char* from) { return (Shorts)_mm512_cvtepi8_epi16(read<__m256i>(from)); }
SHARDED_INLINE Bits nibbles(const char* from) {
  const __m512i words = _mm512_mask_set1_epi32(_mm512_set1_epi32(read<int32_t>(from)), 0xff00, read<int32_t>(from + 4));
  return (Bits)words >> Bits{0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28};
}
SHARDED_INLINE Vector looked_up(const float* table, Bits codes) { return _mm512_permutexvar_ps((__m512i)codes, vector_at(table)); }
#elif SHARDED_BITS == 256
SHARDED_INLINE Integers bytes_as_integers(const char* from) { return (Integers)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
SHARDED_INLINE Shorts bytes_as_shorts(const char* from) { return (Shorts)_mm256_cvtepi8_epi16(read<__m128i>(from)); }
SHARDED_INLINE Bits nibbles(const char* from) { return (Bits{} + read<uint32_t>(from)) >> Bits{0, 4, 8, 12, 16, 20, 24, 28}; }
SHARDED_INLINE Vector looked_up(const float* table, Bits codes) {
  const Vector low = _mm256_permutevar8x32_ps(vector_at(table), (__m256i)codes);
  return _mm256_blendv_ps(low, _mm256_permutevar8x32_ps(vector_at(table + 8), (__m256i)codes), (Vector)(codes << 28));
}
#else
typedef int8_t FourBytes __attribute__((vector_size(4)));
typedef int8_t EightBytes __attribute__((vector_size(8)));
SHARDED_INLINE Integers bytes_as_integers(const char* from) { return __builtin_convertvector(read<FourBytes>(from), Integers); }
SHARDED_INLINE Shorts bytes_as_shorts(const char* from) { return __builtin_convertvector(read<EightBytes>(from), Shorts); }
SHARDED_INLINE Bits nibbles(const char* from) { return (Bits{} + read<uint16_t>(from)) >> Bits{0, 4, 8, 12}; }
SHARDED_INLINE Vector looked_up(const float* table, Bits codes) {
  return Vector{table[codes[0] & 15], table[codes[1] & 15], table[codes[2] & 15], table[codes[3] & 15]};
}
#endif

SHARDED_INLINE Vector as_floats(Integers v) { return __builtin_convertvector(v, Vector); }

// An element is `(level - kZero - its block's zero) * kFactor * its block's scale`.
struct Defaults {
  static constexpr bool kScaled = true, kShifted = false;
  static constexpr float kZero = 0, kFactor = 1;
};

template <DType kDType>
struct Plain : Defaults {
  static constexpr int kBits = 8 * element_bytes(kDType);
  static constexpr bool kScaled = false;
  static SHARDED_INLINE Vector levels(const char* step, int vector) { return load_vector(kDType, step + vector * kWidth * kBits / 8); }
};

template <bool kHasZeros>
struct Int8 : Defaults {
  static constexpr int kBits = 8;
  static constexpr bool kShifted = kHasZeros;
  static SHARDED_INLINE Vector levels(const char* step, int vector) { return as_floats(bytes_as_integers(step + vector * kWidth)); }
};

// Its exponent and mantissa become the low bits of an fp16's exponent and the high bits of its mantissa.
struct Fp8 : Defaults {
  static constexpr int kBits = 8;
  static constexpr float kFactor = 256;
  static SHARDED_INLINE Vector levels(const char* step, int vector) {
    Shorts halves = bytes_as_shorts(step + vector / 2 * 2 * kWidth) * 128;
    // The exponent's top bit has a copy of the sign. This clears it, or sets it for a NaN, the only code that carries.
    halves ^= (halves + 0x80) & 0x4000;
    return from_fp16(read<Narrow>(reinterpret_cast<const char*>(&halves) + vector % 2 * sizeof(Narrow)));
  }
};

struct Int4 : Defaults {
  static constexpr int kBits = 4;
  static constexpr bool kShifted = true;
  static constexpr float kZero = 8;
  static SHARDED_INLINE Vector levels(const char* step, int vector) { return as_floats((Integers)(nibbles(step + vector * kWidth / 2) & 15)); }
};

template <const float* kLevels>
struct Table : Defaults {
  static constexpr int kBits = 4;
  static SHARDED_INLINE Vector levels(const char* step, int vector) { return looked_up(kLevels, nibbles(step + vector * kWidth / 2)); }
};

template <class Body>
SHARDED_INLINE void with_format(const Matrix& matrix, const Body& body) {
  switch (matrix.code) {
    case kInt8: return matrix.zeros ? body(Int8<true>{}) : body(Int8<false>{});
    case kFp8: return body(Fp8{});
    case kInt4: return body(Int4{});
    case kFp4: return body(Table<kFp4Levels>{});
    case kNf4: return body(Table<kNf4Levels>{});
    case kPlain:
      if (matrix.dtype == kFloat32) return body(Plain<kFloat32>{});
      return matrix.dtype == kBFloat16 ? body(Plain<kBFloat16>{}) : body(Plain<kFloat16>{});
  }
}

// One row. Its blocks' scales and zeros are in fp32, and include the format's own.
struct Row {
  const char* values;
  const float *scales, *zeros;
};

SHARDED_INLINE Integers first_bytes(const char* from, int count) {
  if (count == kWidth) return bytes_as_integers(from);
  char padded[kWidth] = {};
  std::memcpy(padded, from, count);
  return bytes_as_integers(padded);
}

// Up to kRows neighbouring rows, whose scales and zeros are widened together.
struct Run {
  static constexpr int kRows = 16;
  static int64_t floats(const Matrix& matrix) { return 2 * (kRows * matrix.blocks_across + kWidth); }

  int64_t first, last, first_block;
  float *scales, *zeros;

  template <class Format>
  static SHARDED_INLINE Run of(const Matrix& matrix, int64_t first, int64_t last, float* scratch) {
    const Run run{first, last, matrix.first_block(first), scratch, scratch + floats(matrix) / 2};
    if (!Format::kScaled) return run;
    const int64_t count = matrix.first_block(last - 1) + matrix.blocks_across - run.first_block;
    const int64_t readable = matrix.first_block(matrix.rows - 1) + matrix.blocks_across - run.first_block;
    const int64_t scale_bytes = matrix.scale_bytes();
    for (int64_t at = 0; at < count; at += kWidth) {
      const int lanes = lanes_for(readable - at);
      const char* from = matrix.scales + (run.first_block + at) * scale_bytes;
      __builtin_prefetch(from + count * scale_bytes);
      const Vector scales = matrix.has_exponents ? larger(all(0x1p-127f), (Vector)(((Bits)first_bytes(from, lanes) & 255) << 23))
                                                 : load_first(matrix.dtype, from, lanes);
      write(reinterpret_cast<char*>(run.scales + at), scales * Format::kFactor);
      if (!Format::kShifted) continue;
      const Vector zeros = matrix.zeros ? as_floats(first_bytes(matrix.zeros + run.first_block + at, lanes)) : Vector{};
      write(reinterpret_cast<char*>(run.zeros + at), zeros + Format::kZero);
    }
    return run;
  }

  // Past the end, it gives the last row again.
  template <class Format>
  SHARDED_INLINE Row row(const Matrix& matrix, int64_t index) const {
    const int64_t row = first + index < last ? first + index : last - 1;
    const int64_t block = Format::kScaled ? matrix.first_block(row) - first_block : 0;
    return {matrix.values + row * matrix.row_bytes, scales + block, zeros + block};
  }
};

// Calls `visit(column, weights)` for each step of the columns [begin, end), where `weights(row, vector)` gives elements.
// Past the end they are finite if the scale is.
template <class Format, int kRows, class Visit>
SHARDED_INLINE void for_each_step(const Row* rows, int64_t block_columns, int64_t begin, int64_t end, const Visit& visit) {
  for (int64_t at = begin, block = Format::kScaled && begin ? begin / block_columns : 0; at < end; ++block) {
    const int64_t stop = Format::kScaled && (block + 1) * block_columns < end ? (block + 1) * block_columns : end;
    const auto weights = [&](const char* step, int row, int vector) SHARDED_LAMBDA {
      Vector v = Format::levels(step, vector);
      if constexpr (Format::kShifted) v -= rows[row].zeros[block];
      if constexpr (Format::kScaled) v *= rows[row].scales[block];
      return v;
    };
    for (; at + kStepColumns <= stop; at += kStepColumns) {
      const uint64_t offset = uint64_t(at) * Format::kBits / 8;
      visit(at, [&](int row, int vector) SHARDED_LAMBDA { return weights(rows[row].values + offset, row, vector); });
    }
    if (__builtin_expect(at < stop, false)) {
      char padded[kRows][kStepColumns * Format::kBits / 8] = {};
      for (int row = 0; row < kRows; ++row) {
        std::memcpy(padded[row], rows[row].values + at * Format::kBits / 8, (stop - at) * Format::kBits / 8);
      }
      visit(at, [&](int row, int vector) SHARDED_LAMBDA { return weights(padded[row], row, vector); });
      at = stop;
    }
  }
}

// Writes whole steps.
template <class Format>
void unpack_row(const Row row, int64_t block_columns, int64_t begin, int64_t end, float* out) {
  for_each_step<Format, 1>(&row, block_columns, begin, end, [&](int64_t at, const auto& weights) SHARDED_LAMBDA {
    Vector step[kStepVectors];
#pragma GCC unroll 8
    for (int vector = 0; vector < kStepVectors; ++vector) step[vector] = weights(0, vector);
#pragma GCC unroll 8
    for (int vector = 0; vector < kStepVectors; ++vector) write(reinterpret_cast<char*>(out + at - begin + vector * kWidth), step[vector]);
  });
}

template <class Format>
void unpack_rows(const Matrix& matrix, int64_t first, int64_t last, DType dtype, char* out) {
  const int64_t columns = matrix.columns, item = element_bytes(dtype);
  const bool is_direct = dtype == kFloat32 && columns % kStepColumns == 0;
  float* wide = reinterpret_cast<float*>(scratch_of(4 * (columns + kStepColumns + Run::floats(matrix))));
  for (; first < last; first += Run::kRows) {
    const Run run = Run::of<Format>(matrix, first, std::min(first + Run::kRows, last), wide + columns + kStepColumns);
    for (int64_t row = 0; row < run.last - first; ++row, out += columns * item) {
      unpack_row<Format>(run.row<Format>(matrix, row), matrix.block_columns, 0, columns, is_direct ? reinterpret_cast<float*>(out) : wide);
      for (int64_t at = 0; at < columns && !is_direct; at += kWidth) {
        store_strided(dtype, out + at * item, item, lanes_for(columns - at), vector_at(wide + at));
      }
    }
  }
}

void unpack(const Matrix& matrix, int64_t first, int64_t last, DType dtype, char* out) {
  with_format(matrix, [&](auto format) { unpack_rows<decltype(format)>(matrix, first, last, dtype, out); });
}
