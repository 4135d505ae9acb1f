// The product for a few tokens. Included by strided_impl.h.
//
// A tile is one row of each stream by several tokens, with one vector of sums for each pair. With a plain weight, every
// sum is taken in the same order, so a result depends neither on its place in the tile nor on the tile's size.

static_assert(kStreams == 4, "a quad has one sum for each stream");
typedef float Quad __attribute__((vector_size(16)));

constexpr int kTileTokens = SHARDED_BITS == 512 ? 6 : SHARDED_BITS == 256 ? 3 : 2;  // as many as the registers hold
constexpr int64_t kPanelColumns = 1024;  // a tile's operands stay in the first cache

// The processor's own prefetcher stops at the end of each page.
struct Lookahead {
  const char* next;
  int64_t apart, pace;  // in bytes, from stream to stream and from step to step

  template <int kLines = 1>
  SHARDED_INLINE void step() {
    SHARDED_UNROLLED for (int line = 0; line < kStreams * kLines; ++line) {
      __builtin_prefetch(next + line / kLines * apart + line % kLines * 64);
    }
    next += pace;
  }
};

#include "fixed_point_impl.h"

// What some steps of rows are multiplied with.
struct Tokens {
  const float* x;  // from the rows' first column on
  int64_t stride, count;
  Quad* totals;  // one for each
  Lookahead ahead;
};

SHARDED_INLINE Quad totals_of(const Vector* sums) {
  Vector v = add_pairs(add_pairs(sums[0], sums[1]), add_pairs(sums[2], sums[3]));
  for (int quads = kWidth / 4; quads > 1; quads /= 2) v = add_quads(v, v);
  return Quad{v[0], v[1], v[2], v[3]};
}

// With the intrinsic, GCC reorders a tile's products until its sums no longer fit in the registers.
SHARDED_INLINE Vector add_in_order(Vector a, Vector b, Vector sum) {
#if SHARDED_BITS >= 256
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return multiply_add(a, b, sum);
#endif
}

template <class Format, int kTokens>
__attribute__((noinline)) void multiply_whole_tile(const Steps<kStreams>& steps, Tokens& tokens, int64_t first) {
  const Row rows[] = {steps.rows[0], steps.rows[1], steps.rows[2], steps.rows[3]};
  const int64_t stride = tokens.stride;
  const float* x = tokens.x + first * stride;
  Lookahead ahead = tokens.ahead;
  Vector sums[kTokens][kStreams];
  SHARDED_UNROLLED for (int pair = 0; pair < kTokens * kStreams; ++pair) sums[pair / kStreams][pair % kStreams] = Vector{};
  steps.for_each<Format>([&](int64_t step, int64_t block) SHARDED_LAMBDA {
    ahead.step<(kStepBytes<Format> > 64 ? 2 : 1)>();
    const auto input = [&](int token, int at) SHARDED_LAMBDA { return vector_at(x + token * stride + step * kStepColumns + at * kWidth); };
    if constexpr (Format::kScaled && kTokens == 1) {  // scaling the sum is less work than scaling its terms
      SHARDED_UNROLLED for (int row = 0; row < kStreams; ++row) {
        Vector sum = input(0, 0) * unscaled<Format>(rows[row], step, block, 0);
        SHARDED_UNROLLED for (int at = 1; at < kStepVectors; ++at) {
          sum = multiply_add(input(0, at), unscaled<Format>(rows[row], step, block, at), sum);
        }
        sums[0][row] = multiply_add(sum, all(rows[row].scales[block]), sums[0][row]);
      }
    } else {
      SHARDED_UNROLLED for (int at = 0; at < kStepVectors; ++at) {
        Vector inputs[kTokens];
        SHARDED_UNROLLED for (int token = 0; token < kTokens; ++token) inputs[token] = input(token, at);
        SHARDED_UNROLLED for (int row = 0; row < kStreams; ++row) {
          const Vector weights = elements<Format>(rows[row], step, block, at);
          SHARDED_UNROLLED for (int token = 0; token < kTokens; ++token) {
            sums[token][row] = add_in_order(inputs[token], weights, sums[token][row]);
          }
        }
      }
    }
  });
  SHARDED_UNROLLED for (int token = 0; token < kTokens; ++token) tokens.totals[first + token] += totals_of(sums[token]);
  tokens.ahead.next = ahead.next;
}

template <class Format, int kMost>
SHARDED_INLINE void multiply_tile(const Steps<kStreams>& steps, Tokens& tokens, int64_t first, int count) {
  if (count == kMost) return multiply_whole_tile<Format, kMost>(steps, tokens, first);
  if constexpr (kMost > 1) multiply_tile<Format, kMost - 1>(steps, tokens, first, count);
}

// The tiles are about equally large, since a small one makes poor use of the processor.
template <class Format>
SHARDED_INLINE void multiply_tiles(const Steps<kStreams>& steps, Tokens& tokens) {
  for (int64_t first = 0, count; first < tokens.count; first += count) {
    const int64_t left = tokens.count - first;
    count = left <= kTileTokens ? left : left < 2 * kTileTokens ? (left + 1) / 2 : kTileTokens;
    multiply_tile<Format, kTileTokens>(steps, tokens, first, count);
  }
}

// Where several tiles would each decode the same codes, those are unpacked once. That pays for bf16 too, with many.
template <class Format>
SHARDED_INLINE void multiply_steps(const Steps<kStreams>& steps, Tokens& tokens) {
  constexpr int kMostInOneGo = Format::kBits == 4 ? 1 : kTileTokens * 2 / 3;  // decoding needs registers too
  if constexpr (!Format::kScaled) {
    if (!std::is_same_v<Format, PairedBFloat16> || tokens.count <= 3 * kTileTokens) return multiply_tiles<Format>(steps, tokens);
  }
  if (tokens.count <= kMostInOneGo) return multiply_tile<Format, kMostInOneGo>(steps, tokens, 0, tokens.count);
  alignas(64) float unpacked[kStreams][kPanelColumns];
  Steps<kStreams> plain = steps;
  for (int stream = 0; stream < kStreams; ++stream) {
    unpack_steps<Format>(steps, stream, unpacked[stream]);
    plain.rows[stream].values = reinterpret_cast<const char*>(unpacked[stream]);
  }
  multiply_tiles<Plain<kFloat32>>(plain, tokens);
}

// Its elements get the order that the format gives the weight's. Each token's row ends in zeros.
template <class Format>
void widen_input(const Linear& op, float* x, int64_t stride) {
  const int64_t columns = op.weight.columns;
  const auto widen = [&](auto format) {
    for (int64_t token = 0; token < op.tokens; ++token, x += stride) {
      const Row row{op.x + token * columns * element_bytes(op.dtype), nullptr, nullptr};
      std::memset(x + columns, 0, 4 * (stride - columns));
      unpack_row<decltype(format)>(op.weight, row, x);
    }
  };
  if constexpr (Format::kScaled) {
    with_floats(op.dtype, widen);
  } else {
    widen(Format{});
  }
}

// Of the rows [first, last) of one stream. `totals` has a quad for each row and token.
void store_results(const Linear& op, const Quad* totals, int stream, int64_t first, int64_t last) {
  const int64_t item = element_bytes(op.out_dtype), tokens = op.tokens;
  for (int64_t row = first; row < last; row += kWidth, totals += kWidth * tokens) {
    const int count = lanes_for(last - row);
    const Vector bias = op.bias ? load_first(op.dtype, op.bias + row * element_bytes(op.dtype), count) : Vector{};
    for (int64_t token = 0; token < tokens; ++token) {
      Vector v = {};
      SHARDED_UNROLLED for (int lane = 0; lane < kWidth; ++lane) v[lane] = totals[lane * tokens + token][stream];
      store_strided(op.out_dtype, op.out + token * op.out_stride + row * item, item, count, v + bias);
    }
  }
}

template <class Format>
void linear_rows(const Linear& op, int64_t first, int64_t last) {
  constexpr int64_t kPrefetchBytes = 2048, kCachedFloats = 1 << 16;
  const Matrix matrix = op.weight;  // a copy, which stores can't change
  const int64_t tokens = op.tokens, length = op.stream_length(), columns = matrix.columns;
  const int64_t x_stride = (columns + 63) / 64 * 64 + 16;  // the 16 keep tokens in different sets of the cache
  const int64_t x_floats = tokens * x_stride, total_floats = Run::kRows * tokens * kStreams, run_floats = Run::floats(matrix);
  const int64_t fixed_bytes = FixedPoint<Format>::bytes(op);
  char* scratch = scratch_of(fixed_bytes + 4 * (x_floats + total_floats + kStreams * run_floats));
  float *x = reinterpret_cast<float*>(scratch + fixed_bytes), *factors = x + x_floats + total_floats;
  Quad* totals = reinterpret_cast<Quad*>(x + x_floats);
  widen_input<Format>(op, x, x_stride);
  const FixedPoint<Format> fixed(op, x, x_stride, scratch);

  // If x is too large for the second cache, the work goes down a panel of columns before it goes on to the next one.
  const int64_t span = fixed || x_floats <= kCachedFloats ? columns : kPanelColumns;
  // A panel's tiles share the fetching of what comes after it, so that memory stays busy while they read from the cache.
  const int64_t tiles = (tokens + kTileTokens - 1) / kTileTokens, apart = length * matrix.row_bytes;
  const int64_t next_panel = span < columns || (fixed && tokens > 1) ? matrix.row_bytes : tiles > 1 ? kPanelColumns * Format::kBits / 8 : 0;
  const int64_t distance = std::max(kPrefetchBytes, next_panel), pace = (kStepBytes<Format> + tiles - 1) / tiles;
  for (; first < last; first += Run::kRows) {
    const int64_t count = std::min<int64_t>(Run::kRows, last - first);
    Run runs[kStreams];
    for (int stream = 0; stream < kStreams; ++stream) {
      const int64_t start = first + stream * length;
      runs[stream] = Run::of<Format>(matrix, std::min(start, matrix.rows - 1), std::min(start + count, matrix.rows), factors + stream * run_floats);
    }
    std::memset(totals, 0, 4 * total_floats);
    for (int64_t begin = 0; begin < columns; begin += span) {
      for (int64_t row = 0; row < count; ++row) {
        Row rows[kStreams];
        for (int stream = 0; stream < kStreams; ++stream) rows[stream] = runs[stream].row<Format>(matrix, row);
        if (fixed) {
          fixed.multiply(rows, totals + row * tokens, {rows[0].values + distance, apart, 0});
          continue;
        }
        for (int64_t at = begin; at < std::min(begin + span, columns); at += kPanelColumns) {
          in_steps<Format, kStreams>(matrix, rows, at, std::min(at + kPanelColumns, columns), [&](const auto& steps) SHARDED_LAMBDA {
            Tokens each{x + steps.first_column, x_stride, tokens, totals + row * tokens, {steps.rows[0].values + distance, apart, pace}};
            multiply_steps<Format>(steps, each);
          });
        }
      }
    }
    for (int stream = 0; stream < kStreams; ++stream) store_results(op, totals, stream, first + stream * length, runs[stream].last);
  }
}

void linear(const Linear& op, int64_t first, int64_t last) {
  with_format(op.weight, [&](auto format) {
    using Format = decltype(format);
    linear_rows<std::conditional_t<std::is_same_v<Format, Plain<kBFloat16>>, PairedBFloat16, Format>>(op, first, last);
  });
}
