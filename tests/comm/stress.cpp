// The native transport for a sanitizer to watch. Threads play the ranks, since TSan sees only one process.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>

#include "collectives.h"

using namespace sharded;
using Floats = std::vector<float>;

namespace {

constexpr int kRanks = 3;

struct GaveUp {};

struct Impatient : Watchdog {
  double limit;
  explicit Impatient(double limit) : limit(limit) {}
  void still_waiting(const std::vector<int>&, double seconds) override {
    if (seconds > limit) throw GaveUp{};
  }
};

char* bytes(Floats& values) { return reinterpret_cast<char*>(values.data()); }

// Runs one collective, whose kind and sizes follow from `round`. Returns whether its result is right.
bool run_round(Channel& channel, unsigned round) {
  std::mt19937 random(round);
  const int64_t hidden = 1 + random() % 67, outer = 1 + random() % 3;
  const int64_t length = random() % (round % 3 ? 9 : 3 * kBoxBytes / (4 * hidden * outer));
  const int64_t cut = random() % (length + 1), second_cut = cut + random() % (length - cut + 1);
  Partition parts{outer, length, 4 * hidden, {{cut, second_cut}, {second_cut, length}, {0, cut}}};
  const auto count = [&](int rank) { return outer * (parts.spans[rank].stop - parts.spans[rank].start) * hidden; };
  const auto all_equal = [](const Floats& values, float value) { return values == Floats(values.size(), value); };
  const int rank = channel.rank;
  const float own = round + rank, sum = kRanks * round + 3;
  Floats whole(outer * length * hidden, own), piece(count(rank), own), out(whole.size());

  switch (round % 5) {
    case 0:
      all_gather(channel, parts, bytes(piece), bytes(out));
      for (int peer = 0; peer < kRanks; ++peer) {
        if (std::count(out.begin(), out.end(), float(round + peer)) != count(peer)) return false;
      }
      return true;
    case 1:
      reduce(channel, parts, *portable_kernels(), kFloat32, bytes(whole), bytes(piece), nullptr);
      return all_equal(piece, sum);
    case 2:
      parts.spans.clear();
      reduce(channel, parts, *portable_kernels(), kFloat32, bytes(whole), bytes(out), nullptr);
      return all_equal(out, sum);
    case 3: {
      Floats residual(piece.size(), 4 - sum);
      const FusedNorm fused{{false, hidden, 0, nullptr, nullptr, 0}, bytes(residual), bytes(out), true, 1};
      reduce(channel, parts, *portable_kernels(), kFloat32, bytes(whole), bytes(piece), &fused);
      return all_equal(piece, 4) && all_equal(out, 1);
    }
    default: {
      std::vector<Floats> received(kRanks);
      std::vector<Buffer> outgoing, incoming;
      for (int peer = 0; peer < kRanks; ++peer) {
        received[peer].resize(count(peer));
        outgoing.push_back({bytes(piece), 4 * count(rank)});
        incoming.push_back({bytes(received[peer]), 4 * count(peer)});
      }
      all_to_all(channel, outgoing, incoming, 4 * std::max({count(0), count(1), count(2)}));
      return all_equal(received[0], round) && all_equal(received[1], round + 1) && all_equal(received[2], round + 2);
    }
  }
}

void run_rank(char* memory, int rank, unsigned rounds, bool trust_results) {
  Impatient watchdog(trust_results ? 60 : 0);
  std::mt19937 random(rank);
  for (unsigned round = 0; round < rounds; ++round) {
    if (random() % 16 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));  // so that peers fall asleep
    const bool disagree = round % 13 == 12;
    const Intent intent = disagree && rank == 1;
    bool right = false;
    try {
      Channel channel(memory, rank, kRanks, intent, watchdog);
      right = run_round(channel, round + 1000 * intent) && !disagree;
    } catch (const Disagreement&) {
      right = disagree;
    } catch (const GaveUp&) {
    }
    if (trust_results && !right) {
      std::fprintf(stderr, "rank %d is wrong in round %u\n", rank, round);
      std::_Exit(1);
    }
  }
}

}  // namespace

// Usage: stress ROUNDS [garbage]. With `garbage`, one rank runs alone on memory that holds random bytes.
int main(int count, char** arguments) {
  const unsigned rounds = std::atoi(arguments[1]);
  char* memory = static_cast<char*>(std::aligned_alloc(4096, kRanks * kRankBytes));
  std::memset(memory, 0, kRanks * kRankBytes);
  if (count > 2) {
    std::mt19937 random;
    for (int64_t at = 0; at < kRanks * kRankBytes; ++at) memory[at] = char(random());
    run_rank(memory, 0, rounds, false);  // with digests that differ
    for (int peer = 1; peer < kRanks; ++peer) std::memset(memory + peer * kRankBytes + 8, 0, 16);
    run_rank(memory, 0, rounds, false);  // and that agree, so that it reads the boxes
  } else {
    std::vector<std::thread> ranks;
    for (int rank = 0; rank < kRanks; ++rank) ranks.emplace_back(run_rank, memory, rank, rounds, true);
    for (std::thread& rank : ranks) rank.join();
  }
  std::free(memory);
  std::puts("finished");
}
