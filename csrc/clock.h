#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "format.h"

namespace gpuprobe {

int64_t realtime_ns();
// Equal in processes whose steady clocks are the same one. Empty if that is not known.
std::string boot_name();

class ClockSource {
 public:
  virtual ~ClockSource() = default;
  virtual int64_t now() = 0;
};

// A process's time line. It begins as the wall clock and never steps, since launches find their
// step by time. While CUPTI's clock agrees with it, that one is read, to match the GPU's records.
class Clock {
 public:
  // With the `lead` of an earlier process, its time line goes on, so that starts stay in order.
  explicit Clock(std::optional<int64_t> lead);

  int64_t now();
  // The same time line, without asking CUPTI, which may be shutting down.
  int64_t steady_now() const;
  // Null: go on without it.
  void follow(ClockSource* source) { source_.store(source, std::memory_order_release); }
  // The time line minus the steady clock.
  int64_t lead() const { return lead_; }
  // The wall clock, and so CUPTI's, minus the time line. It changes only when that is stepped.
  int64_t offset();
  std::vector<ClockStep> steps();

 private:
  std::atomic<ClockSource*> source_{nullptr};
  const int64_t lead_;
  std::atomic<int64_t> offset_{0};
  std::mutex mutex_;
  std::vector<ClockStep> steps_;
};

}  // namespace gpuprobe
