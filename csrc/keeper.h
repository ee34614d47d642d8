#pragma once

#include <deque>
#include <optional>

#include "change_watch.h"
#include "graphs.h"
#include "history.h"
#include "log.h"
#include "side_files.h"
#include "timing_request.h"

namespace gpuprobe {

// All the writing that a step need not wait for: sealing, summing up, timing windows and graphs.
// One thread at a time.
class Keeper {
 public:
  Keeper(Folder& folder, Clock& clock, Log& log, Graphs& graphs, TimedWork& work, Timing& timing);

  void catch_up(bool is_last);

 private:
  struct Excerpt {
    int64_t first_serial, end_serial;
  };

  void store_timing();
  void take(const Span& span);
  void settle_until(size_t count);
  void consider(const Span& span);
  void keep_excerpt(Excerpt wanted);
  void store_window_spans();
  void seal(size_t count);
  void store_notes(bool is_last);
  void mend_or_compact();
  std::string frame_of(const std::vector<Span>& spans);
  size_t history_budget() const;

  Folder& folder_;
  Clock& clock_;
  Log& log_;
  Graphs& graphs_;
  TimedWork& work_;
  Timing& timing_;
  TimingRequests requests_{folder_, timing_};
  SideFiles files_{folder_, work_};
  History history_;
  ChangeWatch changes_;

  std::vector<Span> unsealed_;
  size_t settled_ = 0;  // the next of them, if there is one, is a step that awaits its period
  int64_t sealed_until_ = 0;
  std::deque<Span> recent_;
  std::optional<Excerpt> excerpt_;
  int64_t excerpted_until_ = 0;
  uint32_t window_ = 0;
  int64_t window_spans_until_ = 0;
  std::vector<Span> window_spans_;
  int64_t last_clock_step_ = 0;
  std::chrono::steady_clock::time_point next_attempt_;
};

}  // namespace gpuprobe
