#include "collectives.h"

#include <cstring>

namespace sharded {
namespace {

// The numbering is shared with comm/shm.py.
enum Collective : int64_t { kAllReduce, kReduceScatter, kAllGather };

Span span_of(const Partition& parts, int rank) { return parts.spans.empty() ? Span{0, parts.length} : parts.spans[rank]; }

int64_t longest_piece(const Partition& parts, int ranks) {
  int64_t longest = 0;
  for (int rank = 0; rank < ranks; ++rank) longest = std::max(longest, span_of(parts, rank).stop - span_of(parts, rank).start);
  return parts.outer * longest;
}

Intent intent_of(Collective collective, int64_t dtype, const Partition& parts, bool then_gather) {
  uint64_t digest = then_gather;
  const auto mix = [&](int64_t value) { digest = digest * 1000003 + value; };
  mix(parts.outer);
  mix(parts.item_bytes);
  for (const Span& span : parts.spans) mix(span.start), mix(span.stop);
  return {collective, dtype, parts.outer * parts.length * parts.item_bytes, int64_t(digest)};
}

// One stretch that is contiguous in the whole tensor. Offsets are in bytes.
struct Run {
  int64_t in_whole, in_piece, in_box, items, bytes;
};

// Visits items [first, first + batch) of a rank's piece, as far as it has them.
template <class Visit>
void for_each_run(const Partition& parts, int rank, int64_t first, int64_t batch, const Visit& visit) {
  const Span span = span_of(parts, rank);
  const int64_t width = span.stop - span.start, end = std::min(first + batch, parts.outer * width);
  for (int64_t at = first; at < end;) {
    const int64_t items = std::min(width - at % width, end - at), unit = parts.item_bytes;
    const int64_t in_whole = at / width * parts.length + span.start + at % width;
    visit(Run{in_whole * unit, at * unit, (at - first) * unit, items, items * unit});
    at += items;
  }
}

void unpack_peers(const Channel& channel, const Partition& parts, int64_t first, int64_t batch, char* whole) {
  for (int peer = 0; peer < channel.size; ++peer) {
    if (peer == channel.rank) continue;
    for_each_run(parts, peer, first, batch, [&](const Run& run) {
      std::memcpy(whole + run.in_whole, channel.inbox(peer) + run.in_box, run.bytes);
    });
  }
}

}  // namespace

// Both loops take a step even with nothing to move, so that ranks always compare their intents.

void all_gather(Channel& channel, const Partition& parts, const char* piece, char* whole) {
  const Intent intent = intent_of(kAllGather, -1, parts, false);
  const int64_t batch = kBoxBytes / parts.item_bytes, longest = longest_piece(parts, channel.size);
  for (int64_t first = 0; first == 0 || first < longest; first += batch) {
    for_each_run(parts, channel.rank, first, batch, [&](const Run& run) {
      std::memcpy(channel.outbox() + run.in_box, piece + run.in_piece, run.bytes);
      std::memcpy(whole + run.in_whole, piece + run.in_piece, run.bytes);
    });
    channel.step(intent);
    unpack_peers(channel, parts, first, batch, whole);
  }
}

void reduce(Channel& channel, const Partition& parts, const RowKernels& kernels, DType dtype, const char* whole,
            char* piece, const FusedNorm* fused) {
  const bool scatter = !parts.spans.empty(), gather = scatter && fused && fused->gather;
  const Intent intent = intent_of(scatter ? kReduceScatter : kAllReduce, dtype, parts, gather);
  // To scatter, a box has a lane for each receiver. Otherwise all read the same lane.
  const int64_t batch = kBoxBytes / (scatter ? channel.size : 1) / parts.item_bytes;
  const int64_t lane_bytes = scatter ? batch * parts.item_bytes : 0, longest = longest_piece(parts, channel.size);
  std::vector<const char*> sources(channel.size);

  const auto reduce_run = [&](const Run& run) {
    for (int peer = 0; peer < channel.size; ++peer) {
      sources[peer] = peer == channel.rank ? whole + run.in_whole : channel.inbox(peer) + channel.rank * lane_bytes + run.in_box;
    }
    if (!fused) return kernels.sum(dtype, sources.data(), channel.size, 0, run.bytes / element_bytes(dtype), piece + run.in_piece);
    for_each_row(run.items, fused->norm.hidden, fused->threads, [&](int64_t row) {
      const int64_t offset = row * parts.item_bytes;
      char* total = piece + run.in_piece + offset;
      char* out = fused->out + (gather ? run.in_whole : run.in_piece) + offset;
      kernels.sum(dtype, sources.data(), channel.size, offset, fused->norm.hidden, total);
      kernels.norm(dtype, fused->norm, total, fused->residual ? fused->residual + run.in_piece + offset : nullptr, total, out);
      if (gather) std::memcpy(channel.outbox() + run.in_box + offset, out, parts.item_bytes);
    });
  };

  for (int64_t first = 0; first == 0 || first < longest; first += batch) {
    for (int peer = 0; peer < channel.size; ++peer) {
      if (scatter ? peer == channel.rank : peer != channel.rank) continue;
      for_each_run(parts, peer, first, batch, [&](const Run& run) {
        std::memcpy(channel.outbox() + peer * lane_bytes + run.in_box, whole + run.in_whole, run.bytes);
      });
    }
    channel.step(intent);
    for_each_run(parts, channel.rank, first, batch, reduce_run);
    if (gather) {
      channel.step(intent);
      unpack_peers(channel, parts, first, batch, fused->out);
    }
  }
}

}  // namespace sharded
