// Collectives over a Channel. Tensors larger than a box stream through it.
#pragma once

#include <vector>

#include "channel.h"
#include "rows.h"

namespace sharded {

struct Span {
  int64_t start, stop;
};

// A contiguous tensor seen as [outer, length] items, of which rank r owns [:, spans[r]].
// With no spans, every rank owns all of it.
struct Partition {
  int64_t outer, length, item_bytes;
  std::vector<Span> spans;
};

// Applied to each row as soon as it is reduced, while it is still in the cache.
struct FusedNorm {
  Norm norm;
  const char* residual;  // this rank's rows, or null
  char* out;             // this rank's rows, or all rows with `gather`
  bool gather;
  int threads;
};

struct Buffer {
  char* data;
  int64_t bytes;
};

void all_gather(Channel& channel, const Partition& parts, const char* piece, char* whole);

// Each list has a buffer for each rank. `longest` is the most bytes that any rank sends to any other. It sets the number
// of steps, and never how much is copied.
void all_to_all(Channel& channel, const std::vector<Buffer>& outgoing, const std::vector<Buffer>& incoming, int64_t longest);

// Writes this rank's part of the sum over ranks to `piece`. An item must fit kBoxBytes / size.
// With `fused` an item is a row, and `piece` includes the residual.
void reduce(Channel& channel, const Partition& parts, const RowKernels& kernels, DType dtype, const char* whole,
            char* piece, const FusedNorm* fused);

}  // namespace sharded
