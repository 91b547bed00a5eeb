// The compute threads.
//
// Threads claim tiles from a counter, and a job is done when its tiles are. Nothing waits for a
// thread that is asleep or lent out, so the pool's width can change from op to op.
#pragma once

#include <atomic>
#include <deque>
#include <thread>
#include <vector>

#include "core_marks.h"
#include "types.h"

namespace kvrelay {

class Pool {
 public:
  // The calling thread stands for own[0], and every other CPU gets a worker. Those of `borrowable`
  // run only while `marks` (one per CPU number) shows their CPU to be idle.
  Pool(const std::vector<int>& own, const std::vector<int>& borrowable, CoreMarks::Mark* marks,
       bool pin);
  ~Pool();

  // Calls body(Range) over the tiles [0, count), at most `most` at a time. Claims shrink as the job
  // nears its end: long ones stream memory best, and short ones end together. One caller at a time.
  template <class Body>
  void run(long count, long most, const Body& body) {
    issued_.store(issued_.load(std::memory_order_relaxed) + count, std::memory_order_relaxed);
    if (count == 1) return body(Range{0, 1});
    auto call = [](const void* erased, Range tiles) { (*static_cast<const Body*>(erased))(tiles); };
    run(Job{call, &body, count}, most);
  }

  void pin_caller() const;
  // Makes these of the pool's CPUs its own, and the others borrowable. For the caller, between
  // jobs.
  void assign(const std::vector<int>& own);
  // Its own CPUs, or none if it is not pinned. Any thread may ask.
  std::vector<int> pinned() const;
  // Lets other nodes have our CPUs until the next job.
  void rest();
  // The threads that a job started now could use.
  int width() const;
  // The tiles done so far, roughly. It stands still only if the threads do. Any thread may ask.
  long progress() const { return issued_ - unfinished_; }

 private:
  struct Job {
    void (*call)(const void* body, Range tiles);
    const void* body;
    long count;
  };
  struct alignas(64) Seat {
    Seat(int cpu, bool own) : cpu(cpu), own(own) {}
    std::atomic<int> cpu;
    std::atomic<bool> own;
    std::atomic<int> asleep{0};  // a futex
    std::thread thread;
  };

  void run(const Job& job, long most);
  void work(const Seat& seat);
  void serve(Seat& seat);
  bool usable(const Seat& seat) const { return seat.own || marks_.available(seat.cpu); }

  const CoreMarks marks_;
  const bool pin_;
  std::deque<Seat> seats_;
  std::atomic<bool> resting_{true}, stopping_{false};

  // job_ is read only while holding a tile, when the caller cannot be replacing it.
  alignas(64) std::atomic<long> unclaimed_{0};
  std::atomic<long> most_{1}, shares_{1};
  Job job_{};
  alignas(64) std::atomic<long> unfinished_{0};
  alignas(64) std::atomic<long> issued_{0};
};

}  // namespace kvrelay
