// The product for a few tokens. Included by strided_impl.h.
//
// A tile is one row of each stream by several tokens, with one vector of sums for each pair. Every sum is taken in the
// same order, so a result depends neither on its place in the tile nor on the tile's size.

static_assert(kStreams == 4, "a quad has one sum for each stream");
typedef float Quad __attribute__((vector_size(16)));

constexpr int kTileTokens = SHARDED_BITS == 512 ? 6 : 3;  // as many as the registers hold
constexpr int kUnpackingTokens = 2;                       // for more, packed rows are unpacked before the tiles
constexpr int64_t kPanelColumns = 1024;                   // a tile's weights stay in the first cache, and x in the second

// The processor's own prefetcher stops at the end of each page.
struct Lookahead {
  const char* next;
  int64_t apart, pace;  // in bytes, from stream to stream and from step to step

  template <int kLines = 1>
  SHARDED_INLINE void step() {
#pragma GCC unroll 8
    for (int line = 0; line < kStreams * kLines; ++line) __builtin_prefetch(next + line / kLines * apart + line % kLines * 64);
    next += pace;
  }
};

#include "fixed_point_impl.h"

// Some columns of one row of each stream, and what they are multiplied with.
struct Panel {
  Row rows[kStreams];
  int64_t block_columns, begin, end;
  const float* x;
  int64_t x_stride;
  Quad* totals;  // for each token
  Lookahead ahead;
};

SHARDED_INLINE Quad totals_of(const Vector* sums) {
  Vector v = add_pairs(add_pairs(sums[0], sums[1]), add_pairs(sums[2], sums[3]));
  for (int quads = kWidth / 4; quads > 1; quads /= 2) v = add_quads(v, v);
  return Quad{v[0], v[1], v[2], v[3]};
}

template <class Format, int kTokens>
__attribute__((noinline)) void multiply_tile(Panel& panel, int64_t first_token) {
  const Row rows[] = {panel.rows[0], panel.rows[1], panel.rows[2], panel.rows[3]};
  const int64_t x_stride = panel.x_stride;
  const float* x = panel.x + first_token * x_stride;
  Lookahead ahead = panel.ahead;
  Vector sums[kTokens][kStreams] = {};
  for_each_step<Format, kStreams>(rows, panel.block_columns, panel.begin, panel.end, [&](int64_t at, const auto& weights) SHARDED_LAMBDA {
    ahead.step<Format::kBits == 32 ? 2 : 1>();
#pragma GCC unroll 8
    for (int vector = 0; vector < kStepVectors; ++vector) {
      Vector inputs[kTokens];
#pragma GCC unroll 8
      for (int token = 0; token < kTokens; ++token) inputs[token] = vector_at(x + token * x_stride + at + vector * kWidth);
#pragma GCC unroll 8
      for (int stream = 0; stream < kStreams; ++stream) {
        const Vector weight = weights(stream, vector);
#pragma GCC unroll 8
        for (int token = 0; token < kTokens; ++token) sums[token][stream] = multiply_add(inputs[token], weight, sums[token][stream]);
      }
    }
  });
#pragma GCC unroll 8
  for (int token = 0; token < kTokens; ++token) panel.totals[first_token + token] += totals_of(sums[token]);
  panel.ahead.next = ahead.next;
}

// Whole tiles of kTokens, and then smaller ones for the rest. One token alone would make poor use of the processor.
template <class Format, int kTokens>
SHARDED_INLINE void multiply_tiles(Panel& panel, int64_t token, int64_t tokens) {
  for (; token + kTokens <= tokens && (kTokens < 3 || token + kTokens + 1 != tokens); token += kTokens) {
    multiply_tile<Format, kTokens>(panel, token);
  }
  if constexpr (kTokens > 1) multiply_tiles<Format, kTokens - 1>(panel, token, tokens);
}

template <class Format>
SHARDED_INLINE void multiply_panel(Panel& panel, int64_t tokens) {
  if (!Format::kScaled || tokens <= kUnpackingTokens) {
    return multiply_tiles<Format, Format::kScaled ? kUnpackingTokens : kTileTokens>(panel, 0, tokens);
  }
  alignas(64) float unpacked[kStreams][kPanelColumns];
  const int64_t steps = (panel.end - panel.begin + kStepColumns - 1) / kStepColumns;
  Panel plain{{}, 0, 0, steps * kStepColumns, panel.x + panel.begin, panel.x_stride, panel.totals, panel.ahead};
  for (int stream = 0; stream < kStreams; ++stream) {
    unpack_row<Format>(panel.rows[stream], panel.block_columns, panel.begin, panel.end, unpacked[stream]);
    plain.rows[stream].values = reinterpret_cast<const char*>(unpacked[stream]);
  }
  multiply_tiles<Plain<kFloat32>, kTileTokens>(plain, 0, tokens);
}

// Each token's row ends in zeros.
void widen_input(const Linear& op, float* x, int64_t stride) {
  const int64_t columns = op.weight.columns, item = element_bytes(op.dtype);
  for (int64_t token = 0; token < op.tokens; ++token) {
    for (int64_t at = 0; at < stride; at += kWidth) {
      const Vector v = at < columns ? load_first(op.dtype, op.x + (token * columns + at) * item, lanes_for(columns - at)) : Vector{};
      write(reinterpret_cast<char*>(x + token * stride + at), v);
    }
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
#pragma GCC unroll 16
      for (int lane = 0; lane < kWidth; ++lane) v[lane] = totals[lane * tokens + token][stream];
      store_strided(op.out_dtype, op.out + token * op.out_stride + row * item, item, count, v + bias);
    }
  }
}

template <class Format>
void linear_rows(const Linear& op, int64_t first, int64_t last) {
  constexpr int64_t kPrefetchBytes = 2048, kStepBytes = kStepColumns * Format::kBits / 8;
  const Matrix matrix = op.weight;  // a copy, which stores can't change
  const int64_t tokens = op.tokens, length = op.stream_length(), columns = matrix.columns;
  const int64_t x_stride = (columns + 63) / 64 * 64 + 16;  // the 16 keep tokens in different sets of the cache
  const int64_t x_floats = tokens * x_stride, total_floats = Run::kRows * tokens * kStreams, run_floats = Run::floats(matrix);
  const int64_t fixed_bytes = FixedPoint<Format>::bytes(op);
  char* scratch = scratch_of(fixed_bytes + 4 * (x_floats + total_floats + kStreams * run_floats));
  float *x = reinterpret_cast<float*>(scratch + fixed_bytes), *factors = x + x_floats + total_floats;
  Quad* totals = reinterpret_cast<Quad*>(x + x_floats);
  widen_input(op, x, x_stride);
  const FixedPoint<Format> fixed(op, x, x_stride, scratch);

  // One tile reads each row from end to end. Several go down a panel, and share the fetching of its next row.
  const int64_t tiles = (tokens + kTileTokens - 1) / kTileTokens, span = tiles == 1 || fixed ? columns : kPanelColumns;
  const int64_t distance = tokens == 1 ? kPrefetchBytes : std::max(kPrefetchBytes, matrix.row_bytes);
  Panel panel{{}, matrix.block_columns, 0, 0, x, x_stride, totals, {nullptr, length * matrix.row_bytes, (kStepBytes + tiles - 1) / tiles}};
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
        for (int stream = 0; stream < kStreams; ++stream) panel.rows[stream] = runs[stream].row<Format>(matrix, row);
        panel.totals = totals + row * tokens;
        if (fixed) {
          fixed.multiply(panel.rows, panel.totals, {panel.rows[0].values + distance, panel.ahead.apart, 0});
          continue;
        }
        for (panel.begin = begin; panel.begin < std::min(begin + span, columns); panel.begin = panel.end) {
          panel.end = std::min(panel.begin + kPanelColumns, columns);
          panel.ahead.next = panel.rows[0].values + panel.begin * Format::kBits / 8 + (tiles == 1 ? kPrefetchBytes : distance);
          multiply_panel<Format>(panel, tokens);
        }
      }
    }
    for (int stream = 0; stream < kStreams; ++stream) store_results(op, totals, stream, first + stream * length, runs[stream].last);
  }
}

void linear(const Linear& op, int64_t first, int64_t last) {
  with_format(op.weight, [&](auto format) { linear_rows<decltype(format)>(op, first, last); });
}
