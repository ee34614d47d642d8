#pragma once

#include <atomic>
#include <cstdint>

namespace gpuprobe {

int64_t realtime_ns();

class ClockSource {
 public:
  virtual ~ClockSource() = default;
  virtual int64_t now() = 0;
};

// A process's time line. It begins as the wall clock and never steps, since launches find their
// step by time. While CUPTI's clock agrees with it, that one is read, to match the GPU's records.
class Clock {
 public:
  Clock();

  int64_t now();
  // Null: go on without it.
  void follow(ClockSource* source) { source_.store(source, std::memory_order_release); }
  // Whether the wall clock, and so CUPTI's, has been set since this time line began.
  bool was_stepped();
  // Forgets such a step. Only while no time has been recorded.
  void restart();

 private:
  std::atomic<ClockSource*> source_{nullptr};
  // Wall minus steady time. NTP's slewing moves both clocks alike, so only a step changes it.
  std::atomic<int64_t> lead_;
  std::atomic<bool> stepped_{false};
};

}  // namespace gpuprobe
