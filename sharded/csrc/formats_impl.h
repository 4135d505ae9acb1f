// Reads the rows of a Matrix as vectors of fp32. Included by strided_impl.h.
//
// A format has `kBits` for each element, and `levels(step, vector)` gives one vector of the step at that address.

#define SHARDED_LAMBDA __attribute__((always_inline))
#define SHARDED_UNROLLED _Pragma("GCC unroll 32")

constexpr int kStepVectors = kStepColumns / kWidth;
typedef int16_t Shorts __attribute__((vector_size(4 * kWidth)));

// As in kernels/packed.py.
constexpr float kFp4Levels[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.f, -0.5, -1, -1.5, -2, -3, -4, -6};
constexpr float kNf4Levels[] = {-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
                                -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
                                0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
                                0.7229568362236023, 1.0};

SHARDED_INLINE Vector vector_at(const float* from) { return read<Vector>(reinterpret_cast<const char*>(from)); }

// `nibbles` has a code in the low four bits of each lane.
#if SHARDED_BITS == 512
SHARDED_INLINE Integers bytes_as_integers(const char* from) { return (Integers)_mm512_cvtepi8_epi32(read<__m128i>(from)); }
SHARDED_INLINE Shorts bytes_as_shorts(const char* from) { return (Shorts)_mm512_cvtepi8_epi16(read<__m256i>(from)); }
SHARDED_INLINE Bits nibbles(const char* from) {
  const __m512i words = _mm512_mask_set1_epi32(_mm512_set1_epi32(read<int32_t>(from)), 0xff00, read<int32_t>(from + 4));
  return (Bits)words >> Bits{0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28};
}
template <const float* kLevels>
SHARDED_INLINE Vector looked_up(const char* step, int vector) {
  return _mm512_permutexvar_ps((__m512i)nibbles(step + 8 * vector), vector_at(kLevels));
}
#elif SHARDED_BITS == 256
SHARDED_INLINE Integers bytes_as_integers(const char* from) { return (Integers)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
SHARDED_INLINE Shorts bytes_as_shorts(const char* from) { return (Shorts)_mm256_cvtepi8_epi16(read<__m128i>(from)); }
SHARDED_INLINE Bits nibbles(const char* from) { return (Bits{} + read<uint32_t>(from)) >> Bits{0, 4, 8, 12, 16, 20, 24, 28}; }

// Permuting floats is slow, so each byte of the levels is looked up by itself, for a whole step.
template <const float* kLevels>
SHARDED_INLINE Vector looked_up(const char* step, int vector) {
  const __m256i order = _mm256_setr_epi8(0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1,  // as unpacking will need them
                                         2, -1, 3, -1, 6, -1, 7, -1, 10, -1, 11, -1, 14, -1, 15, -1);
  const Bits pairs = (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(step)), order);
  const auto byte = [&](int at) SHARDED_LAMBDA {
    char table[16];
    SHARDED_UNROLLED for (int code = 0; code < 16; ++code) table[code] = read<uint32_t>(reinterpret_cast<const char*>(kLevels + code)) >> 8 * at;
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), (__m256i)((pairs | pairs << 4) & 0x0f0f0f0f));
  };
  const __m256i low = vector < 2 ? _mm256_unpacklo_epi8(byte(0), byte(1)) : _mm256_unpackhi_epi8(byte(0), byte(1));
  const __m256i high = vector < 2 ? _mm256_unpacklo_epi8(byte(2), byte(3)) : _mm256_unpackhi_epi8(byte(2), byte(3));
  return (Vector)(vector % 2 ? _mm256_unpackhi_epi16(low, high) : _mm256_unpacklo_epi16(low, high));
}
#else
typedef int8_t FourBytes __attribute__((vector_size(4)));
typedef int8_t EightBytes __attribute__((vector_size(8)));
SHARDED_INLINE Integers bytes_as_integers(const char* from) { return __builtin_convertvector(read<FourBytes>(from), Integers); }
SHARDED_INLINE Shorts bytes_as_shorts(const char* from) { return __builtin_convertvector(read<EightBytes>(from), Shorts); }
SHARDED_INLINE Bits nibbles(const char* from) { return (Bits{} + read<uint16_t>(from)) >> Bits{0, 4, 8, 12}; }
template <const float* kLevels>
SHARDED_INLINE Vector looked_up(const char* step, int vector) {
  const unsigned codes = read<uint16_t>(step + 2 * vector);
  return Vector{kLevels[codes & 15], kLevels[codes >> 4 & 15], kLevels[codes >> 8 & 15], kLevels[codes >> 12]};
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

// A vector of the even elements and then one of the odd ones, so that nothing is shuffled. It is for little-endian hosts.
struct PairedBFloat16 : Plain<kBFloat16> {
  static SHARDED_INLINE Vector levels(const char* step, int vector) {
    const Bits pairs = read<Bits>(step + vector / 2 * sizeof(Bits));
    return (Vector)(vector % 2 ? pairs & 0xffff0000 : pairs << 16);
  }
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

template <bool kHasZeros>
struct Int4 : Defaults {
  static constexpr int kBits = 4;
  static constexpr bool kShifted = kHasZeros;
  static constexpr float kZero = 8;
  static SHARDED_INLINE Vector levels(const char* step, int vector) { return as_floats((Integers)(nibbles(step + vector * kWidth / 2) & 15)); }
};

template <const float* kLevels>
struct Table : Defaults {
  static constexpr int kBits = 4;
  static SHARDED_INLINE Vector levels(const char* step, int vector) { return looked_up<kLevels>(step, vector); }
};

template <class Body>
SHARDED_INLINE void with_floats(DType dtype, const Body& body) {
  dtype == kFloat32 ? body(Plain<kFloat32>{}) : dtype == kBFloat16 ? body(Plain<kBFloat16>{}) : body(Plain<kFloat16>{});
}

template <class Body>
SHARDED_INLINE void with_format(const Matrix& matrix, const Body& body) {
  switch (matrix.code) {
    case kInt8: return matrix.zeros ? body(Int8<true>{}) : body(Int8<false>{});
    case kFp8: return body(Fp8{});
    case kInt4: return matrix.zeros ? body(Int4<true>{}) : body(Int4<false>{});
    case kFp4: return body(Table<kFp4Levels>{});
    case kNf4: return body(Table<kNf4Levels>{});
    case kPlain: return with_floats(matrix.dtype, body);
  }
}

// One row. Its blocks' scales and zeros are in fp32, and include the format's own.
struct Row {
  const char* values;
  const float *scales, *zeros;
};

// Writes whole vectors of `widen(address)`. It reads beyond `count` numbers only where so many are `readable`.
template <class Widen>
__attribute__((noinline)) void widen_numbers(const char* from, int64_t item, int64_t count, int64_t readable, float* out, Widen widen) {
  int64_t at = 0;
  for (const int64_t end = std::min(count, readable - kWidth + 1); at < end; at += kWidth) {
    __builtin_prefetch(from + (at + count) * item);
    write(reinterpret_cast<char*>(out + at), widen(from + at * item));
  }
  if (at >= count) return;
  char padded[sizeof(Vector)] = {};
  std::memcpy(padded, from + at * item, (count - at) * item);
  write(reinterpret_cast<char*>(out + at), widen(padded));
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
    const auto widen = [&](const char* all_blocks, int64_t item, float* out, auto function) SHARDED_LAMBDA {
      widen_numbers(all_blocks + run.first_block * item, item, count, readable, out, function);
    };
    if (matrix.has_exponents) {
      widen(matrix.scales, 1, run.scales, [](const char* from) SHARDED_LAMBDA {
        return larger(all(0x1p-127f), (Vector)(((Bits)bytes_as_integers(from) & 255) << 23)) * Format::kFactor;
      });
    } else {
      with_floats(matrix.dtype, [&](auto floats) SHARDED_LAMBDA {
        widen(matrix.scales, floats.kBits / 8, run.scales,
              [](const char* from) SHARDED_LAMBDA { return decltype(floats)::levels(from, 0) * Format::kFactor; });
      });
    }
    if (matrix.zeros) {
      widen(matrix.zeros, 1, run.zeros, [](const char* from) SHARDED_LAMBDA { return as_floats(bytes_as_integers(from)) + Format::kZero; });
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

// Whole steps of some rows.
template <int kRows>
struct Steps {
  Row rows[kRows];                 // from the first step on, and from its block on
  int64_t first_column, count;
  int64_t in_block, in_first_block;  // how many steps share a scale

  // Calls `visit(step, block)`.
  template <class Format, class Visit>
  SHARDED_INLINE void for_each(const Visit& visit) const {
    for (int64_t step = 0, steps = count, block = 0, left = in_first_block; step < steps; ++step) {
      visit(step, block);
      const bool is_last = Format::kScaled && !--left;
      left = is_last ? in_block : left, block += is_last;
    }
  }
};

template <class Format>
constexpr int kStepBytes = kStepColumns * Format::kBits / 8;

template <class Format>
SHARDED_INLINE Vector unscaled(const Row& row, int64_t step, int64_t block, int vector) {
  const Vector levels = Format::levels(row.values + step * kStepBytes<Format>, vector);
  return Format::kShifted ? levels - row.zeros[block] : Format::kZero ? levels - Format::kZero : levels;
}

template <class Format>
SHARDED_INLINE Vector elements(const Row& row, int64_t step, int64_t block, int vector) {
  const Vector v = unscaled<Format>(row, step, block, vector);
  return Format::kScaled ? v * row.scales[block] : v;
}

// Calls `visit(steps)` for the columns [begin, end). A last step that is short gets a call of its own, with a padded copy.
template <class Format, int kRows, class Visit>
SHARDED_INLINE void in_steps(const Matrix& matrix, const Row* rows, int64_t begin, int64_t end, const Visit& visit) {
  const int64_t in_block = (matrix.block_columns + kStepColumns - 1) / kStepColumns;
  char padded[kRows][kStepBytes<Format>];
  while (begin < end) {
    const int64_t first = begin / kStepColumns, block = Format::kScaled && first >= in_block ? first / in_block : 0;
    Steps<kRows> steps;
    steps.first_column = begin, steps.count = std::max<int64_t>((end - begin) / kStepColumns, 1);
    steps.in_block = in_block, steps.in_first_block = (block + 1) * in_block - first;
    for (int at = 0; at < kRows; ++at) {
      steps.rows[at] = {rows[at].values + first * kStepBytes<Format>, rows[at].scales + block, rows[at].zeros + block};
      if (__builtin_expect(end - begin >= kStepColumns, true)) continue;
      std::memcpy(std::memset(padded[at], 0, sizeof padded[at]), steps.rows[at].values, (end - begin) * Format::kBits / 8);
      steps.rows[at].values = padded[at];
    }
    visit(steps);
    begin += steps.count * kStepColumns;
  }
}

template <class Format, int kRows>
SHARDED_INLINE void unpack_steps(const Steps<kRows>& steps, int index, float* __restrict out) {
  const Row row = steps.rows[index];
  steps.template for_each<Format>([&](int64_t step, int64_t block) SHARDED_LAMBDA {
    Vector vectors[kStepVectors];
    SHARDED_UNROLLED for (int at = 0; at < kStepVectors; ++at) vectors[at] = elements<Format>(row, step, block, at);
    SHARDED_UNROLLED for (int at = 0; at < kStepVectors; ++at) write(reinterpret_cast<char*>(out + step * kStepColumns + at * kWidth), vectors[at]);
  });
}

// Writes whole steps.
template <class Format>
void unpack_row(const Matrix& matrix, const Row& row, float* out) {
  in_steps<Format, 1>(matrix, &row, 0, matrix.columns,
                      [&](const Steps<1>& steps) SHARDED_LAMBDA { unpack_steps<Format>(steps, 0, out + steps.first_column); });
}

template <class Format>
void unpack_rows(const Matrix& matrix, int64_t first, int64_t last, DType dtype, char* out) {
  const int64_t columns = matrix.columns, item = element_bytes(dtype);
  const bool is_direct = dtype == kFloat32 && columns % kStepColumns == 0;
  float* wide = reinterpret_cast<float*>(scratch_of(4 * (columns + kStepColumns + Run::floats(matrix))));
  for (; first < last; first += Run::kRows) {
    const Run run = Run::of<Format>(matrix, first, std::min(first + Run::kRows, last), wide + columns + kStepColumns);
    for (int64_t row = 0; row < run.last - first; ++row, out += columns * item) {
      unpack_row<Format>(matrix, run.row<Format>(matrix, row), is_direct ? reinterpret_cast<float*>(out) : wide);
      for (int64_t at = 0; at < columns && !is_direct; at += kWidth) {
        store_strided(dtype, out + at * item, item, lanes_for(columns - at), vector_at(wide + at));
      }
    }
  }
}

void unpack(const Matrix& matrix, int64_t first, int64_t last, DType dtype, char* out) {
  with_format(matrix, [&](auto format) { unpack_rows<decltype(format)>(matrix, first, last, dtype, out); });
}
