// Ends a process that has hung, even if it holds the GIL for ever.
//
// The timer counts its own sleeps and reads no clock, so it stands still while the process is
// paused. Python's faulthandler has such a timer too, but that one fires as a long pause ends.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <mutex>
#include <thread>

namespace kvrelay {

// Starts the timer, or sets it anew. When it runs out, it raises SIGUSR1 and exits with 1.
inline void set_hang_timer(double seconds) {
  static constexpr std::chrono::duration<double> kTick(0.25);
  static std::atomic<long> ticks_left;
  static std::once_flag started;
  ticks_left = static_cast<long>(seconds / kTick.count());
  std::call_once(started, [] {
    std::thread([] {
      while (ticks_left-- > 0) std::this_thread::sleep_for(kTick);
      std::raise(SIGUSR1);
      _exit(1);
    }).detach();
  });
}

}  // namespace kvrelay
