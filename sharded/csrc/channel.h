// Lock-step mailboxes in memory that the ranks of one host share.
//
// In each step every rank fills its outbox, publishes it, waits for the others and reads theirs.
// Two boxes a rank alternate, so one wait a step is enough: a rank refills a box only after all
// have published the step in between, which they do after reading that box.
#pragma once

#include <atomic>
#include <cstdint>

namespace sharded {

constexpr int64_t kBoxBytes = 1 << 20;
constexpr int64_t kControlBytes = 4096;
constexpr int64_t kRankBytes = kControlBytes + 2 * kBoxBytes;

// What a rank believes it is doing. It is only compared, never used as a size.
struct Intent {
  int64_t collective, dtype, bytes, digest;
};

struct Disagreement {
  int peer;
  Intent mine, theirs;
};

// Asked now and then while a rank sleeps. It gives up the wait by throwing.
struct Watchdog {
  virtual void still_waiting(int peer, double seconds) = 0;
};

class Channel {
 public:
  Channel(char* memory, int rank, int size, Watchdog& watchdog);

  char* outbox() const { return box(rank, steps_ + 1); }
  const char* inbox(int peer) const { return box(peer, steps_); }
  // Publishes the outbox and waits for every inbox. Throws Disagreement, on all ranks alike.
  void step(const Intent& intent);

  const int rank, size;

 private:
  struct Control {
    alignas(128) std::atomic<uint32_t> published;
    Intent intents[2];
    alignas(128) std::atomic<uint32_t> sleepers;
  };

  Control& control(int peer) const { return *reinterpret_cast<Control*>(memory_ + peer * kRankBytes); }
  char* box(int peer, uint32_t step) const { return memory_ + peer * kRankBytes + kControlBytes + step % 2 * kBoxBytes; }
  void wait_for(int peer);

  char* memory_;
  Watchdog& watchdog_;
  uint32_t steps_;
};

}  // namespace sharded
