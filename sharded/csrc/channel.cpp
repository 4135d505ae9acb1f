#include "channel.h"

#include <climits>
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

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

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

Channel::Channel(char* memory, int rank, int size, Intent intent, Watchdog& watchdog)
    : rank(rank), size(size), memory_(memory), intent_(intent), watchdog_(watchdog), steps_(control(rank).published.load()) {}

void Channel::step() {
  Control& mine = control(rank);
  const int turn = ++steps_ % 2;
  mine.intents[turn] = intent_;
  mine.published.store(steps_);
  if (mine.sleepers.load()) wake_all(mine.published);

  first_sleep_ = {};
  for (int peer = 0; peer < size; ++peer) wait_for(peer);
  for (int peer = 0; peer < size; ++peer) {
    if (control(peer).intents[turn] != intent_) throw Disagreement{};
  }
}

void Channel::wait_for(int peer) {
  for (int spin = 0; spin < kSpins; ++spin) {
    if (!is_late(peer)) return;
    relax();
  }
  const Clock::time_point start = Clock::now();
  while (is_late(peer)) {
    if (seconds_since(start) < kYieldSeconds) {
      std::this_thread::yield();  // with more ranks than cores, the peer may need this core
      continue;
    }
    if (first_sleep_ == Clock::time_point{}) first_sleep_ = start;
    Control& theirs = control(peer);
    ++theirs.sleepers;
    sleep_while_equal(theirs.published, steps_ - 1);
    --theirs.sleepers;
    if (!is_late(peer)) return;
    std::vector<int> late;  // all of them, so that a slow peer can't hide a dead one
    for (int other = peer; other < size; ++other) {
      if (is_late(other)) late.push_back(other);
    }
    watchdog_.still_waiting(late, seconds_since(first_sleep_));
  }
}

}  // namespace sharded
