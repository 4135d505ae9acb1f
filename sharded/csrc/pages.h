// Large results lie in fresh memory, where the faults for small pages cost several times as much as the arithmetic.
#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace sharded {

// Only a hint, for a buffer that is about to be written in full. From 32 MiB on, malloc always maps new pages.
// Smaller buffers are usually reused, and the hint would outlive them in the heap.
inline void prefer_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  if (bytes < 16 * kHugePage) return;
  const int64_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  madvise(data + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace sharded
