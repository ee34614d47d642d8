#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "folder.h"
#include "timing.h"

namespace gpuprobe {

// The two files by which ranks agree on a window that is yet to begin. One is written by
// gpuprobe/live/recording/timing_request.py, and one by the first rank to see a change in decode.
// Only the keeper reads them, so no step ever waits for that.
class TimingRequests {
 public:
  TimingRequests(Folder& folder, Timing& timing);

  void poll();
  // As soon as the last such window is long enough ago.
  void time_a_change() { change_is_waiting_ = true; }

 private:
  using Steady = std::chrono::steady_clock;
  struct Request {
    uint32_t id = 0;
    int64_t steps = 0, decode_steps = 0;
    // It is for a process that has run at least `floor` working steps. -1: not for this one.
    int64_t floor = -1, start = -1;
  };

  Request read(const char* name);
  void answer_the_user();
  bool join_change(int64_t working_steps);
  void announce_change(int64_t working_steps);

  Folder& folder_;
  Timing& timing_;
  // A request counts once, and one that is older than this process was not meant for it.
  uint32_t seen_, last_request_, last_change_;
  bool change_is_waiting_ = false;
  int changes_timed_ = 0;
  Steady::time_point next_poll_, next_change_, rate_measured_;
  int64_t steps_when_measured_ = 0;
  double steps_per_second_ = 0;
};

}  // namespace gpuprobe
