#include "pool.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

namespace kvrelay {
namespace {

using namespace std::chrono_literals;

// Waits without sleeping. Soon it yields as well, since the thread that is waited for, or the
// router, may need this very core.
class Spinner {
 public:
  void spin() {
    if (elapsed() > 10us) {
      sched_yield();
      return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
  // Outlasts the Python between two steps, so that a running batch never pays for a wake-up.
  bool tired() const { return elapsed() > 500us; }

 private:
  std::chrono::nanoseconds elapsed() const { return std::chrono::steady_clock::now() - start_; }
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

void pin_to(int cpu) {
  std::vector<cpu_set_t> sets(cpu / CPU_SETSIZE + 1);
  const size_t size = sets.size() * sizeof(cpu_set_t);
  CPU_SET_S(cpu, size, sets.data());
  sched_setaffinity(0, size, sets.data());  // if the cpuset has shrunk, the thread floats instead
}

void wake(std::atomic<int>& asleep) {
  if (asleep.exchange(0)) syscall(SYS_futex, &asleep, FUTEX_WAKE_PRIVATE, 1);
}

}  // namespace

Pool::Pool(const std::vector<int>& own, const std::vector<int>& borrowable, CoreMarks::Mark* marks,
           bool pin)
    : marks_(marks), pin_(pin) {
  for (int cpu : own) seats_.emplace_back(cpu, true);
  for (int cpu : borrowable) seats_.emplace_back(cpu, false);
  for (size_t i = 1; i < seats_.size(); i++) {
    seats_[i].thread = std::thread([this, &seat = seats_[i]] { serve(seat); });
  }
}

Pool::~Pool() {
  stopping_ = true;
  for (Seat& seat : seats_) {
    wake(seat.asleep);
    if (seat.thread.joinable()) seat.thread.join();
  }
  rest();
}

void Pool::pin_caller() const {
  if (pin_) pin_to(seats_[0].cpu);
}

void Pool::assign(const std::vector<int>& own) {
  auto is_own = [&](const Seat& seat) { return std::ranges::count(own, seat.cpu.load()) > 0; };
  const auto first = std::ranges::find_if(seats_, is_own);
  if (first == seats_.end()) return;
  rest();
  // The caller cannot step aside as a worker does, so it always sits on a CPU of its own.
  first->cpu = seats_[0].cpu.exchange(first->cpu);
  for (Seat& seat : seats_) seat.own = is_own(seat);
  wake(first->asleep);
  pin_caller();
}

std::vector<int> Pool::pinned() const {
  std::vector<int> cpus;
  for (const Seat& seat : seats_) {
    if (pin_ && seat.own) cpus.push_back(seat.cpu);
  }
  return cpus;
}

void Pool::rest() {
  resting_ = true;
  for (const Seat& seat : seats_) marks_.release(seat.cpu);
}

int Pool::width() const {
  return std::count_if(seats_.begin(), seats_.end(), [&](const Seat& s) { return usable(s); });
}

void Pool::run(const Job& job, long most) {
  if (resting_.load(std::memory_order_relaxed)) resting_ = false;
  long threads = 0;
  for (Seat& seat : seats_) {
    if (seat.own) marks_.take(seat.cpu);
    if (!usable(seat)) continue;
    threads++;
    if (seat.asleep.load(std::memory_order_relaxed)) wake(seat.asleep);
  }
  job_ = job;
  most_.store(most, std::memory_order_relaxed);
  shares_.store(2 * threads - 1, std::memory_order_relaxed);
  unfinished_.store(job.count, std::memory_order_relaxed);
  unclaimed_.store(job.count, std::memory_order_release);
  work(seats_[0]);
  for (Spinner spinner; unfinished_.load(std::memory_order_acquire) > 0;) spinner.spin();
}

void Pool::work(const Seat& seat) {
  for (long left; (left = unclaimed_.load(std::memory_order_relaxed)) > 0;) {
    if (!seat.own && !marks_.borrow(seat.cpu)) return;
    const long claim = std::clamp(left / shares_.load(std::memory_order_relaxed), 1L,
                                  most_.load(std::memory_order_relaxed));
    // A new job may have begun with the same count left. The claim is then on that one, so the job
    // and its limit are read only afterwards.
    if (!unclaimed_.compare_exchange_weak(left, left - claim, std::memory_order_acquire)) continue;
    if (seat.own) marks_.take(seat.cpu);
    const long end = job_.count - left + claim, most = most_.load(std::memory_order_relaxed);
    for (long begin = end - claim; begin < end; begin += most) {
      job_.call(job_.body, {begin, std::min(begin + most, end)});
    }
    unfinished_.fetch_sub(claim, std::memory_order_release);
  }
}

void Pool::serve(Seat& seat) {
  int pinned_to = -1;
  for (Spinner spinner; !stopping_;) {
    if (pin_ && pinned_to != seat.cpu) pin_to(pinned_to = seat.cpu);
    const bool welcome = usable(seat) && !resting_.load(std::memory_order_relaxed);
    if (welcome && unclaimed_.load(std::memory_order_relaxed) > 0) {
      work(seat);
    } else if (welcome && !spinner.tired()) {
      spinner.spin();
      continue;
    } else {
      // Sleeping through the start of a job loses no work: the others claim its tiles.
      seat.asleep = 1;
      if (!stopping_) syscall(SYS_futex, &seat.asleep, FUTEX_WAIT_PRIVATE, 1, nullptr);
      seat.asleep = 0;
    }
    spinner = {};
  }
}

}  // namespace kvrelay
