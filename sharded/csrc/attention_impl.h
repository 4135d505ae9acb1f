// Attention of a few queries over a cache, where the time goes into reading it. Included by strided_impl.h.
//
// The positions in use are taken in blocks, with a running softmax. Queries work in teams of four, and each team
// passes over a block while that is in the first-level cache. A vector of scores has a quad for each of a few keys,
// and in it a lane for each query of the team.

constexpr int kTeam = Attention::kTeam, kKeys = kWidth / kTeam, kLongestBlock = 64;
constexpr int64_t kBlockBytes = 16384;  // so that a block and the next one fit the first-level cache

// The positions that some query attends to.
struct Visible {
  const int32_t* positions;  // the last is repeated, to fill a vector of scores
  int64_t count;
  bool is_biased;  // whether the mask has anything but zeros there
};

// A quick test of a stretch of the mask, since most of a large cache may be unused. It may miss a strided one.
SHARDED_INLINE bool hides_all(const Attention& op, const char* mask, int64_t count) {
  const int64_t all_but_last = (count - 2) * op.mask_step + element_bytes(op.mask_dtype);
  return load_element(op.mask_dtype, mask) == -kInfinity && !std::memcmp(mask, mask + op.mask_step, all_but_last);
}

Visible find_visible(const Attention& op, int64_t batch, int64_t first_head, int32_t* positions) {
  constexpr int64_t kStretch = 256;
  Integers lanes;
  for (int lane = 0; lane < kWidth; ++lane) lanes[lane] = lane;
  const int64_t heads = !op.mask.data ? 0 : op.mask.head ? op.group : 1, rows = op.mask.position ? op.length : 1;
  const int64_t capacity = op.capacity, step = op.mask_step;
  int64_t count = 0;
  unsigned biased = 0;
  for (int64_t at = 0; at < capacity; at += kWidth) {
    bool skips = heads && at % kStretch == 0 && at + kStretch <= capacity;
    for (int64_t row = 0; skips && row < heads * rows; ++row) {
      skips = hides_all(op, op.mask.row(batch, first_head + row / rows, row % rows) + at * step, kStretch);
    }
    if (skips) {
      at += kStretch - kWidth;
      continue;
    }
    const int width = lanes_for(capacity - at);
    unsigned seen = heads ? 0 : ~0u, nonzero = 0;
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t row = 0; row < rows; ++row) {
        const Vector mask = load_strided(op.mask_dtype, op.mask.row(batch, first_head + head, row) + at * step, step, width);
        seen |= differing(mask, all(-kInfinity)), nonzero |= differing(mask, Vector{});
      }
    }
    seen &= (1u << width) - 1, biased |= seen & nonzero;
    if (seen == (1u << kWidth) - 1) {
      write(reinterpret_cast<char*>(positions + count), lanes + int32_t(at));
      count += kWidth;
    } else {
      for (; seen; seen &= seen - 1) positions[count++] = at + __builtin_ctz(seen);
    }
  }
  for (int64_t at = count; count && at % kKeys; ++at) positions[at] = positions[count - 1];
  return {positions, count, biased != 0};
}

// Fetches the keys and values of later positions, spread evenly over the arithmetic so that memory is never idle.
struct Prefetcher {
  const char *keys, *values;
  int64_t key_step, value_step, key_bytes, value_bytes;
  const int32_t *next, *end;
  int64_t ticks_for_keys, credit = 0;  // kKeys positions are fetched in that many ticks

  SHARDED_INLINE void fetch() {
    if (next == end) return;
    const char *key = keys + *next * key_step, *value = values + *next * value_step;
    for (int64_t at = 0; at < key_bytes; at += 64) __builtin_prefetch(key + at);
    for (int64_t at = 0; at < value_bytes; at += 64) __builtin_prefetch(value + at);
    ++next;
  }

  SHARDED_INLINE void tick() {
    for (credit += kKeys; credit >= ticks_for_keys; credit -= ticks_for_keys) fetch();
  }
};

// A team's part of the working memory.
struct Team {
  Vector *peak, *total;    // the largest score so far, and sums of the weights, laid out as scores
  Vector *queries, *sums;  // the team's vectors for the first features, then for the next, and so on

  Team(const Attention& op, char* scratch, int64_t index) {
    float* floats = reinterpret_cast<float*>(scratch) + index * op.floats_of_team();
    peak = reinterpret_cast<Vector*>(floats), total = peak + 1;
    queries = reinterpret_cast<Vector*>(floats + 2 * Attention::kPadding);
    sums = queries + kTeam * Attention::padded(op.key_width) / kWidth;
  }
};

// Of one KV head.
struct Block {
  const char *keys, *values;
  const int32_t* positions;
  int count;
};

// With kPairs, each lane holds two bf16 features of a query or key, which are moved about as one fp32.
template <DType kType, bool kPairs, int kQueries>
SHARDED_INLINE void add_products(Vector (&dots)[kKeys][kTeam], const Vector* queries, const char* const* keys, int64_t at, int count) {
  constexpr DType kRead = kPairs ? kFloat32 : kType;
  for (int key = 0; key < kKeys; ++key) {
    const Vector features = load_first(kRead, keys[key] + at * element_bytes(kRead), count);
    for (int query = 0; query < kQueries; ++query) dots[key][query] = add_product<kPairs>(features, queries[query], dots[key][query]);
  }
}

template <DType kType, bool kPairs, int kQueries>
SHARDED_INLINE Vector scores_of(const Attention& op, const Vector* queries, const char* first_key, const int32_t* positions) {
  const char* keys[kKeys];
  for (int key = 0; key < kKeys; ++key) keys[key] = first_key + positions[key] * op.key.position;
  Vector dots[kKeys][kTeam] = {}, quads[kKeys];
  const int64_t lanes = op.key_width >> kPairs;
  int64_t at = 0;
  for (; at + kWidth <= lanes; at += kWidth, queries += kTeam) add_products<kType, kPairs, kQueries>(dots, queries, keys, at, kWidth);
  if (at < lanes) add_products<kType, kPairs, kQueries>(dots, queries, keys, at, lanes - at);
  for (int key = 0; key < kKeys; ++key) {
    quads[key] = add_pairs(add_pairs(dots[key][0], dots[key][1]), add_pairs(dots[key][2], dots[key][3]));
  }
  for (int left = kKeys / 2; left; left /= 2) {
    for (int key = 0; key < left; ++key) quads[key] = add_quads(quads[2 * key], quads[2 * key + 1]);
  }
  return quads[0] * op.scale;
}

// Turns a block's scores into weights, and returns the factor by which the earlier weights have shrunk.
SHARDED_INLINE Vector to_weights(const Team& team, Vector* scores, int vectors) {
  Vector peak = *team.peak;
  for (int at = 0; at < vectors; ++at) peak = larger(scores[at], peak);
  peak = larger_of_quads(peak);
  const Vector shrink = exponential(*team.peak - peak);
  Vector total = {};
  for (int at = 0; at < vectors; ++at) total += scores[at] = exponential(scores[at] - peak);
  *team.peak = peak, *team.total = multiply_add(*team.total, shrink, total);
  return shrink;
}

// For kVectors vectors of features from `at` on, each with `count` lanes.
template <DType kType, int kQueries, int kVectors>
SHARDED_INLINE void add_values(const Attention& op, const Team& team, const Block& block, const float* weights, Vector shrink,
                               int64_t at, int count, Prefetcher& prefetcher) {
  Vector fresh[kVectors][kQueries] = {}, *sums = team.sums + at / kWidth * kTeam;
  const char* values = block.values + at * element_bytes(kType);
  for (int64_t key = 0; key < block.count; ++key) {
    if (key % kKeys == 0) prefetcher.tick();
    const char* value = values + block.positions[key] * op.value.position;
    for (int vector = 0; vector < kVectors; ++vector) {
      const Vector features = load_first(kType, value + vector * kWidth * element_bytes(kType), count);
      for (int query = 0; query < kQueries; ++query) {
        fresh[vector][query] = multiply_add(features, all((weights + key * kTeam)[query]), fresh[vector][query]);
      }
    }
  }
  for (int vector = 0; vector < kVectors; ++vector) {
    for (int query = 0; query < kQueries; ++query) {
      sums[vector * kTeam + query] = multiply_add(sums[vector * kTeam + query], all(shrink[query]), fresh[vector][query]);
    }
  }
}

constexpr int kValueVectors = SHARDED_BITS == 512 ? 4 : 2;  // as many as leave the sums in registers

// `masks` has the row of each query, or is null.
template <DType kType, bool kPairs, int kQueries>
void attend(const Attention& op, const Team& team, const Block& block, const char* const* masks, Prefetcher& prefetcher) {
  Vector scores[kLongestBlock / kKeys];
  float* each = reinterpret_cast<float*>(scores);
  const int vectors = (block.count + kKeys - 1) / kKeys;
  for (int at = 0; at < vectors; ++at) {
    prefetcher.tick();
    scores[at] = scores_of<kType, kPairs, kQueries>(op, team.queries, block.keys, block.positions + at * kKeys);
  }
  for (int key = 0; masks && key < block.count; ++key) {
    for (int query = 0; query < kQueries; ++query) {
      const float bias = load_element(op.mask_dtype, masks[query] + block.positions[key] * op.mask_step);
      each[key * kTeam + query] = bias == -kInfinity ? bias : each[key * kTeam + query] + bias;
    }
  }
  for (int at = block.count * kTeam; at < vectors * kWidth; ++at) each[at] = -kInfinity;
  const Vector shrink = to_weights(team, scores, vectors);
  int64_t at = 0;
  for (; at + kValueVectors * kWidth <= op.value_width; at += kValueVectors * kWidth) {
    add_values<kType, kQueries, kValueVectors>(op, team, block, each, shrink, at, kWidth, prefetcher);
  }
  for (; at < op.value_width; at += kWidth) {
    add_values<kType, kQueries, 1>(op, team, block, each, shrink, at, lanes_for(op.value_width - at), prefetcher);
  }
}

template <DType kType, bool kPairs = false>
constexpr decltype(&attend<kType, kPairs, 1>) kAttendByQueries[] = {attend<kType, kPairs, 1>, attend<kType, kPairs, 2>,
                                                                    attend<kType, kPairs, 3>, attend<kType, kPairs, 4>};

void attention(const Attention& op, int64_t batch, int64_t kv_head, char* scratch) {
  const int64_t queries = op.group * op.length, teams = op.teams(), first_head = kv_head * op.group, item = element_bytes(op.dtype);
  const int64_t team_bytes = teams * op.floats_of_team() * sizeof(float);
  const Visible visible = find_visible(op, batch, first_head, reinterpret_cast<int32_t*>(scratch + team_bytes));
  const auto row_of = [&](const Attention::Operand& operand, int64_t query) {
    return operand.row(batch, first_head + query / op.length, query % op.length);
  };

  const char *keys = op.key.row(batch, kv_head, 0), *values = op.value.row(batch, kv_head, 0);
  constexpr int64_t kPass = kValueVectors * kWidth;
  const int64_t passes = 1 + op.value_width / kPass + (op.value_width % kPass + kWidth - 1) / kWidth;
  Prefetcher prefetcher{keys, values, op.key.position, op.value.position, op.key_width * item, op.value_width * item,
                        visible.positions, visible.positions + visible.count, teams * passes};
  const int64_t block_length = std::clamp<int64_t>(kBlockBytes / ((op.key_width + op.value_width) * item) / 8 * 8, 8, kLongestBlock);
  for (int at = 0; at < block_length; ++at) prefetcher.fetch();

  const bool pairs = op.dtype == kBFloat16 && op.key_width % 2 == 0 && multiplies_pairs();
  const DType lane_dtype = pairs ? kFloat32 : op.dtype;
  std::memset(scratch, 0, team_bytes);
  for (int64_t query = 0; query < queries; ++query) {
    const Team team(op, scratch, query / kTeam);
    const char* row = row_of(op.query, query);
    *team.peak = all(-__FLT_MAX__);  // finite, so that a masked score less the peak is no NaN
    for (int64_t at = 0, lanes = op.key_width >> pairs; at < lanes; at += kWidth) {
      const Vector features = load_first(lane_dtype, row + at * element_bytes(lane_dtype), lanes_for(lanes - at));
      team.queries[at / kWidth * kTeam + query % kTeam] = features;
    }
  }

  const auto* by_queries = pairs                   ? kAttendByQueries<kBFloat16, SHARDED_BITS == 512>
                           : op.dtype == kFloat32  ? kAttendByQueries<kFloat32>
                           : op.dtype == kBFloat16 ? kAttendByQueries<kBFloat16>
                                                   : kAttendByQueries<kFloat16>;
  for (int64_t first = 0; first < visible.count; first += block_length) {
    const Block block{keys, values, visible.positions + first, int(std::min(block_length, visible.count - first))};
    for (int64_t index = 0; index < teams; ++index) {
      const int members = std::min<int64_t>(kTeam, queries - index * kTeam);
      const char* masks[kTeam];
      for (int member = 0; visible.is_biased && member < members; ++member) masks[member] = row_of(op.mask, index * kTeam + member);
      by_queries[members - 1](op, Team(op, scratch, index), block, visible.is_biased ? masks : nullptr, prefetcher);
    }
  }

  for (int64_t query = 0; query < queries; ++query) {
    const Team team(op, scratch, query / kTeam);
    char* row = row_of(op.out, query);
    float total = 0;
    for (int lane = query % kTeam; lane < kWidth; lane += kTeam) total += (*team.total)[lane];
    for (int64_t at = 0; at < op.value_width; at += kWidth) {
      const Vector sum = team.sums[at / kWidth * kTeam + query % kTeam];
      store_strided(op.dtype, row + at * item, item, lanes_for(op.value_width - at), total == 0 ? Vector{} : sum / total);
    }
  }
}
