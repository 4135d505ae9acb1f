#include "collectives.h"

#include <cstring>

#include "pages.h"

namespace sharded {
namespace {

Span span_of(const Partition& parts, int rank) { return parts.spans.empty() ? Span{0, parts.length} : parts.spans[rank]; }

int64_t longest_piece(const Partition& parts, int ranks) {
  int64_t longest = 0;
  for (int rank = 0; rank < ranks; ++rank) longest = std::max(longest, span_of(parts, rank).stop - span_of(parts, rank).start);
  return parts.outer * longest;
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

// Every loop takes a step even with nothing to move, so that ranks always compare their intents.

void all_gather(Channel& channel, const Partition& parts, const char* piece, char* whole) {
  prefer_huge_pages(whole, parts.outer * parts.length * parts.item_bytes);
  const int64_t batch = kBoxBytes / parts.item_bytes, longest = longest_piece(parts, channel.size);
  for (int64_t first = 0; first == 0 || first < longest; first += batch) {
    for_each_run(parts, channel.rank, first, batch, [&](const Run& run) {
      std::memcpy(channel.outbox() + run.in_box, piece + run.in_piece, run.bytes);
      std::memcpy(whole + run.in_whole, piece + run.in_piece, run.bytes);
    });
    channel.step();
    unpack_peers(channel, parts, first, batch, whole);
  }
}

void all_to_all(Channel& channel, const std::vector<Buffer>& outgoing, const std::vector<Buffer>& incoming, int64_t longest) {
  const int64_t lane_bytes = kBoxBytes / channel.size;  // a box has a lane for each receiver
  for (int64_t first = 0; first == 0 || first < longest; first += lane_bytes) {
    for (int peer = 0; peer < channel.size; ++peer) {
      const int64_t bytes = std::min(outgoing[peer].bytes - first, lane_bytes);
      if (bytes > 0) std::memcpy(channel.outbox() + peer * lane_bytes, outgoing[peer].data + first, bytes);
    }
    channel.step();
    for (int peer = 0; peer < channel.size; ++peer) {
      const int64_t bytes = std::min(incoming[peer].bytes - first, lane_bytes);
      if (bytes > 0) std::memcpy(incoming[peer].data + first, channel.inbox(peer) + channel.rank * lane_bytes, bytes);
    }
  }
}

void reduce(Channel& channel, const Partition& parts, const RowKernels& kernels, DType dtype, const char* whole,
            char* piece, const FusedNorm* fused) {
  const bool scatter = !parts.spans.empty(), gather = scatter && fused && fused->gather;
  // To scatter, a box has a lane for each receiver. Otherwise all read the same lane.
  const int64_t batch = kBoxBytes / (scatter ? channel.size : 1) / parts.item_bytes;
  const int64_t lane_bytes = scatter ? batch * parts.item_bytes : 0, longest = longest_piece(parts, channel.size);
  std::vector<const char*> sources(channel.size);
  const Span mine = span_of(parts, channel.rank);
  const int64_t slice_bytes = parts.outer * parts.item_bytes, piece_bytes = (mine.stop - mine.start) * slice_bytes;
  prefer_huge_pages(piece, piece_bytes);
  if (fused) prefer_huge_pages(fused->out, gather ? parts.length * slice_bytes : piece_bytes);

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
    channel.step();
    for_each_run(parts, channel.rank, first, batch, reduce_run);
    if (gather) {
      channel.step();
      unpack_peers(channel, parts, first, batch, fused->out);
    }
  }
}

}  // namespace sharded
