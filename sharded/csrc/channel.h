// Lock-step mailboxes in memory that the ranks of one host share.
//
// In each step every rank fills its outbox, publishes it, waits for the others and reads theirs.
// Two boxes a rank alternate, so one wait a step is enough: a rank refills a box only after all
// have published the step in between, which they do after reading that box.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <vector>

namespace sharded {

using Clock = std::chrono::steady_clock;

constexpr int64_t kBoxBytes = 1 << 20;
constexpr int64_t kControlBytes = 4096;
constexpr int64_t kRankBytes = kControlBytes + 2 * kBoxBytes;

// A digest of what a rank believes it is doing, and of what it takes to be equal on all ranks.
using Intent = uint64_t;

struct Disagreement {};

// Asked now and then while a rank sleeps. It gives up the wait by throwing.
struct Watchdog {
  virtual void still_waiting(const std::vector<int>& late_peers, double seconds) = 0;
};

// Serves one collective. Nothing that it reads from the shared memory is used as a size or an offset.
class Channel {
 public:
  Channel(char* memory, int rank, int size, Intent intent, Watchdog& watchdog);

  char* outbox() const { return box(rank, steps_ + 1); }
  const char* inbox(int peer) const { return box(peer, steps_); }
  // Publishes the outbox and waits for every inbox. Throws Disagreement, on all ranks alike.
  void step();

  const int rank, size;

 private:
  struct Control {
    alignas(128) std::atomic<uint32_t> published;  // must come first: shared_file.py reads it too
    Intent intents[2];
    alignas(128) std::atomic<uint32_t> sleepers;
  };
  static_assert(sizeof(Control) <= kControlBytes);

  Control& control(int peer) const { return *reinterpret_cast<Control*>(memory_ + peer * kRankBytes); }
  char* box(int peer, uint32_t step) const { return memory_ + peer * kRankBytes + kControlBytes + step % 2 * kBoxBytes; }
  bool is_late(int peer) const { return control(peer).published.load() == steps_ - 1; }  // else level, or one ahead
  void wait_for(int peer);

  char* memory_;
  const Intent intent_;
  Watchdog& watchdog_;
  uint32_t steps_;
  Clock::time_point first_sleep_;  // of this step, from which its timeout counts
};

}  // namespace sharded
