// Products with 4-bit codes whose levels are whole numbers or halves, in integers. Included by product_impl.h.
//
// Converting each code to a float takes longer than reading it from memory. So x is converted instead: each
// eight neighbours share a power of two as their unit, and have 16 bits in half precision, or 24 in fp32.

// For other formats and processors.
template <class Format, class = void>
struct FixedPoint {
  static int64_t bytes(const Linear&) { return 0; }
  FixedPoint(const Linear&, const float*, int64_t, char*) {}
  explicit operator bool() const { return false; }
  void multiply(const Row*, Quad*, Lookahead) const {}
};

#if SHARDED_BITS >= 256  // its vectors always have 256 bits

// 64 columns of one token. A lane has the eight that meet one word of codes.
struct Digits {
  __m256i even[3], odd[3];  // signed bytes, from the lowest to the highest
  __m256i bias;             // takes away what was added to the levels
  Floats sum, unit;
  int64_t blocks[2];  // of the two halves
};

// An outlier's unit would round its neighbours away, which shows in a row whose weight for it is 0.
struct Outliers {
  Floats largest = {}, others = {};  // the sum of all but the largest of each eight

  SHARDED_INLINE bool are_harmless(DType dtype, int64_t columns) const {
    const float allowed = dtype == kFloat32 ? 2 : dtype == kFloat16 ? 16 : 128;  // so that it errs as one rounding does
    float top = 0, rest = 0;
    for (int lane = 0; lane < 8; ++lane) top = std::max(top, largest[lane]), rest += others[lane];
    return top * __builtin_sqrtf(float(columns)) <= allowed * rest;
  }
};

// Gives false if an element is not finite, or if units would leave the range of floats.
template <int kDigits>
SHARDED_INLINE bool to_digits(const float* x, int added_to_levels, float factor, Digits& out, Outliers& outliers) {
  Floats columns[8];
  Words largest = {};
  SHARDED_UNROLLED for (int at = 0; at < 8; ++at) {
    columns[at] = Floats{x[at], x[at + 8], x[at + 16], x[at + 24], x[at + 32], x[at + 40], x[at + 48], x[at + 56]};
    const __m256i size = (__m256i)((Words)columns[at] & 0x7fffffff);
    outliers.others += (Floats)_mm256_min_epu32((__m256i)largest, size);
    largest = (Words)_mm256_max_epu32((__m256i)largest, size);
  }
  outliers.largest = _mm256_max_ps(outliers.largest, (Floats)largest);
  const Floats top = (Floats)select((Words)(largest == 0), (Words)(Floats{} + 1), largest);
  // The highest number that signed digits can spell is 0x7f7f..., which is a little short of a power of two.
  const Floats unit = (Floats)((Words)(top * 1.01f) & 0x7f800000) / float(1 << (8 * kDigits - 2)), per_unit = 1 / unit;
  Words sum = {}, bytes[2][kDigits] = {};
  SHARDED_UNROLLED for (int at = 0; at < 8; ++at) {
    const Words number = (Words)_mm256_cvtps_epi32(columns[at] * per_unit), digits = (number + 0x808080) ^ 0x808080;
    sum += number;
    for (int digit = 0; digit < kDigits; ++digit) bytes[at % 2][digit] |= (digits >> 8 * digit & 255) << at / 2 * 8;
  }
  for (int digit = 0; digit < kDigits; ++digit) out.even[digit] = (__m256i)bytes[0][digit], out.odd[digit] = (__m256i)bytes[1][digit];
  out.bias = (__m256i)(sum * uint32_t(-added_to_levels)), out.sum = _mm256_cvtepi32_ps((__m256i)sum), out.unit = unit * factor;
  return _mm256_movemask_ps((Floats)((top > 0x1p-60f) & (top < 0x1p60f))) == 255;
}

template <class Format>
struct FixedPoint<Format, std::enable_if_t<Format::kBits == 4 && !std::is_same_v<Format, Table<kNf4Levels>>>> {
  static constexpr int64_t kMostTokens = 4, kColumns = 64;
  static constexpr bool kIsFp4 = std::is_same_v<Format, Table<kFp4Levels>>;  // its levels become `2 * level + 12`

  static int64_t steps_of(const Linear& op) { return op.tokens <= kMostTokens ? (op.weight.columns + kColumns - 1) / kColumns : 0; }
  static int64_t bytes(const Linear& op) { return (op.tokens * steps_of(op) * sizeof(Digits) + 63) / 64 * 64; }

  const Digits* digits;
  int64_t tokens, steps, row_bytes, pace;
  bool is_fp32, fits;

  FixedPoint(const Linear& op, const float* x, int64_t x_stride, char* scratch)
      : digits(reinterpret_cast<Digits*>(scratch)), tokens(op.tokens), steps(steps_of(op)), row_bytes(op.weight.row_bytes),
        pace((kColumns / 2 + tokens - 1) / tokens), is_fp32(op.dtype == kFloat32), fits(steps) {
    const int added = kIsFp4 ? 12 : Format::kShifted ? 0 : 8;
    const float factor = kIsFp4 ? 0.5 : 1;
    for (int64_t token = 0; token < tokens; ++token) {
      Outliers outliers;
      for (int64_t step = 0; step < steps; ++step) {
        Digits& out = reinterpret_cast<Digits*>(scratch)[token * steps + step];
        const float* from = x + token * x_stride + step * kColumns;
        fits &= is_fp32 ? to_digits<3>(from, added, factor, out, outliers) : to_digits<2>(from, added, factor, out, outliers);
        for (int half : {0, 1}) out.blocks[half] = std::min(step * kColumns + half * 32, op.weight.columns - 1) / op.weight.block_columns;
      }
      fits &= outliers.are_harmless(op.dtype, op.weight.columns);
    }
  }

  explicit operator bool() const { return fits; }

  SHARDED_INLINE void multiply(const Row* rows, Quad* totals, Lookahead ahead) const {
    is_fp32 ? multiply_as<3>(rows, totals, ahead) : multiply_as<2>(rows, totals, ahead);
  }

  template <int kDigits>
  static SHARDED_INLINE Floats add_step(const Digits& x, const char* from, const Row& row, Floats sum) {
    const auto by_lane = [&](const float* by_block) SHARDED_LAMBDA {
      return (Floats)_mm256_blend_ps(_mm256_set1_ps(by_block[x.blocks[0]]), _mm256_set1_ps(by_block[x.blocks[1]]), 0xf0);
    };
    const Words codes = read<Words>(from);
    __m256i even = (__m256i)(codes & 0x0f0f0f0f), odd = (__m256i)(codes >> 4 & 0x0f0f0f0f);
    if (kIsFp4) {
      const __m256i levels = _mm256_broadcastsi128_si256(_mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0));
      even = _mm256_shuffle_epi8(levels, even), odd = _mm256_shuffle_epi8(levels, odd);
    }
    Words dot = Format::kShifted ? Words{} : (Words)x.bias;
    SHARDED_UNROLLED for (int digit = 0; digit < kDigits; ++digit) {
      const __m256i fours = _mm256_add_epi16(_mm256_maddubs_epi16(even, x.even[digit]), _mm256_maddubs_epi16(odd, x.odd[digit]));
      dot += (Words)_mm256_madd_epi16(fours, _mm256_set1_epi16(digit ? 256 : 1)) << (digit == 2 ? 8 : 0);
    }
    Floats v = _mm256_cvtepi32_ps((__m256i)dot);
    if (Format::kShifted) v = _mm256_fnmadd_ps(by_lane(row.zeros), x.sum, v);
    return _mm256_fmadd_ps(v * x.unit, by_lane(row.scales), sum);
  }

  template <int kDigits>
  __attribute__((noinline)) void multiply_as(const Row* rows, Quad* totals, Lookahead ahead) const {
    ahead.pace = pace;
    for (int64_t token = 0; token < tokens; ++token) {
      const Digits* x = digits + token * steps;
      Floats sums[kStreams] = {};
      int64_t at = 0;
      for (; at + kColumns / 2 <= row_bytes; at += kColumns / 2, ++x) {
        ahead.step();
        SHARDED_UNROLLED for (int stream = 0; stream < kStreams; ++stream) {
          sums[stream] = add_step<kDigits>(*x, rows[stream].values + at, rows[stream], sums[stream]);
        }
      }
      SHARDED_UNROLLED for (int stream = 0; stream < kStreams; ++stream) {
        if (__builtin_expect(at == row_bytes, true)) break;
        char padded[kColumns / 2] = {};
        std::memcpy(padded, rows[stream].values + at, row_bytes - at);
        sums[stream] = add_step<kDigits>(*x, padded, rows[stream], sums[stream]);
      }
      const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
      totals[token] = _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
    }
  }
};

#endif
