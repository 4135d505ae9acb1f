#include "channel.h"

#include <chrono>
#include <climits>
#include <cstring>
#include <thread>

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace sharded {
namespace {

constexpr int kSpins = 200;
// Ranks of a model drift apart by less than this between collectives, and a wake-up is slow.
constexpr double kYieldSeconds = 0.002;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

#ifdef __linux__
void sleep_while_equal(std::atomic<uint32_t>& word, uint32_t value) {
  const timespec watchdog_period{0, 50'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &watchdog_period, nullptr, 0);
}
void wake_all(std::atomic<uint32_t>& word) { syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0); }
#else
void sleep_while_equal(std::atomic<uint32_t>&, uint32_t) { std::this_thread::sleep_for(std::chrono::milliseconds(1)); }
void wake_all(std::atomic<uint32_t>&) {}
#endif

}  // namespace

Channel::Channel(char* memory, int rank, int size, Watchdog& watchdog)
    : rank(rank), size(size), memory_(memory), watchdog_(watchdog), steps_(control(rank).published.load()) {}

void Channel::step(const Intent& intent) {
  Control& mine = control(rank);
  ++steps_;
  mine.intents[steps_ % 2] = intent;
  mine.published.store(steps_);
  if (mine.sleepers.load()) wake_all(mine.published);

  for (int peer = 0; peer < size; ++peer) wait_for(peer);
  for (int peer = 0; peer < size; ++peer) {
    const Intent theirs = control(peer).intents[steps_ % 2];
    if (std::memcmp(&theirs, &intent, sizeof intent)) throw Disagreement{peer, intent, theirs};
  }
}

void Channel::wait_for(int peer) {
  Control& theirs = control(peer);
  const uint32_t behind = steps_ - 1;  // a peer is one step behind, level, or one ahead
  for (int spin = 0; spin < kSpins; ++spin) {
    if (theirs.published.load() != behind) return;
    relax();
  }
  const auto start = std::chrono::steady_clock::now();
  const auto waited = [&] { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(); };
  while (theirs.published.load() == behind) {
    if (waited() < kYieldSeconds) {
      std::this_thread::yield();  // with more ranks than cores, the peer may need this core
      continue;
    }
    ++theirs.sleepers;
    sleep_while_equal(theirs.published, behind);
    --theirs.sleepers;
    if (theirs.published.load() == behind) watchdog_.still_waiting(peer, waited());
  }
}

}  // namespace sharded
