// Who is using each CPU, in memory that the nodes of one host share.
//
// A busy node marks its own CPUs, and may borrow any CPU without a live mark. Marks expire, so a
// killed node strands nothing.
#pragma once

#include <time.h>

#include <atomic>
#include <cstdint>
#include <random>

namespace kvrelay {

class CoreMarks {
 public:
  // A cache line each, so that renewing one mark does not disturb the readers of another.
  struct alignas(64) Mark {
    std::atomic<uint64_t> word;  // expiry in milliseconds, then the holder in the low bits
  };
  // Longer than a tile or the pause between two steps, and short enough not to be missed.
  static constexpr uint64_t kLeaseMs = 250;

  explicit CoreMarks(Mark* marks) : marks_(marks), holder_(std::random_device()() & kHolderMask) {}

  // Whether no other node holds `cpu`.
  bool available(int cpu) const { return available(marks_[cpu].word.load(), now_ms()); }

  // Marks one of our own CPUs, whoever has borrowed it.
  void take(int cpu) const {
    const uint64_t now = now_ms();
    if (!fresh(marks_[cpu].word.load(), now)) marks_[cpu].word.store(mark(now));
  }

  // Marks another node's CPU, if it is available.
  bool borrow(int cpu) const {
    const uint64_t now = now_ms();
    uint64_t seen = marks_[cpu].word.load();
    if (fresh(seen, now)) return true;
    return available(seen, now) && marks_[cpu].word.compare_exchange_strong(seen, mark(now));
  }

  void release(int cpu) const {
    uint64_t seen = marks_[cpu].word.load();
    if (ours(seen)) marks_[cpu].word.compare_exchange_strong(seen, 0);
  }

 private:
  static constexpr int kHolderBits = 24;
  static constexpr uint64_t kHolderMask = (1 << kHolderBits) - 1;

  static uint64_t now_ms() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  }
  uint64_t mark(uint64_t now) const { return (now + kLeaseMs) << kHolderBits | holder_; }
  bool ours(uint64_t word) const { return (word & kHolderMask) == holder_; }
  bool available(uint64_t word, uint64_t now) const {
    return ours(word) || word >> kHolderBits <= now;
  }
  bool fresh(uint64_t word, uint64_t now) const {
    return ours(word) && word >> kHolderBits > now + kLeaseMs * 7 / 8;
  }

  Mark* marks_;
  uint64_t holder_;
};

}  // namespace kvrelay
