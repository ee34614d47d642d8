#pragma once

#include <atomic>
#include <mutex>

#include "background.h"
#include "clock.h"
#include "log.h"
#include "timed_work.h"
#include "window_policy.h"

namespace gpuprobe {

// The source of GPU records. A method that returns false has recorded why.
class Tracer : public ClockSource {
 public:
  virtual bool enable() = 0;
  virtual void disable() = 0;
  virtual bool synchronize() = 0;
  virtual bool flush(bool unfinished_too) = 0;
};

// Opens and closes timing windows. After any failure it gives up timing, and counting goes on.
class Timing {
 public:
  Timing(Log& log, Clock& clock, TimedWork& work, TimingMode mode, uint64_t record_budget);

  void attach(Tracer& tracer);
  // Steps will come, so a long start-up is not a program that marks none.
  void expect_steps() { steps_expected_ = true; }
  // On the launching thread, outside any CUPTI callback. Returns why the step is traced.
  Cause step_begins(StepKind kind, int64_t step_number);
  // On our own thread, ten times a second.
  void tick();
  void process_exits();
  // Leaves the tracer off and holding no buffer of ours, for another profiler to take.
  void release_tracer();
  // CUPTI has shut itself down and must not be called again. Safe inside a callback.
  void tracer_died();

  // As for WindowPolicy. No steps withdraws the request.
  void ask(uint32_t request, int64_t start, int64_t steps, int64_t decode_steps);
  bool may_time_changes() const;
  void time_change(int64_t start);
  Progress progress();

  // Synchronising would invalidate a capture, so windows and captures exclude each other.
  void capture_begins();
  void capture_ends() { open_captures_ -= 1; }
  bool capture_is_open() const { return open_captures_ > 0; }

  bool in_window() const { return in_window_.load(std::memory_order_relaxed); }
  uint32_t window() const { return window_.load(std::memory_order_relaxed); }
  void store(CallRecord call);
  // On CUPTI's threads. They take no lock of ours, since a flush that holds it waits for them.
  // The first also moves the operation from CUPTI's clock onto our time line.
  bool admit(OperationRecord& operation, bool clock_held);
  void store(const TimedOperations& timed, uint64_t delivered);
  // Whether the wall clock has gone on steadily since the window opened.
  bool clock_held();

 private:
  enum class Wait { None, Pending, Succeeded, Failed };

  template <class Action>
  void outside_captures(Action action);
  bool needs_switching();
  void switch_tracing();
  void open_window();
  void close_window();
  void wait_for_gpu(Tracer& tracer);
  void stop_tracing();
  void check_budget();
  bool unasked_budget_is_spent() const { return 2 * unasked_records_ >= record_budget_; }

  Log& log_;
  Clock& clock_;
  TimedWork& work_;
  const TimingMode mode_;
  const uint64_t record_budget_;

  std::mutex policy_mutex_;
  WindowPolicy policy_;

  // Held across calls into CUPTI, so a step takes it only when it has something to switch.
  std::mutex tracer_mutex_;
  std::atomic<Tracer*> tracer_{nullptr};
  int ticks_waiting_to_stop_ = 0;

  std::mutex wait_mutex_;
  Condition wait_ended_;
  std::atomic<Wait> wait_{Wait::None};
  // Above 0 while records may still come for a window that closed before the GPU had finished.
  std::atomic<int> ticks_left_to_drain_{0};

  std::atomic<Cause> wanted_;
  std::atomic<bool> given_up_{false};
  std::atomic<bool> tracer_stuck_{false};
  std::atomic<bool> steps_expected_{false};
  std::atomic<bool> tracing_{false};
  std::atomic<bool> in_window_{false};
  std::atomic<uint32_t> window_{0};
  std::atomic<int64_t> window_start_{0};
  std::atomic<int64_t> window_clock_offset_{0};
  std::atomic<bool> window_was_asked_{false};
  std::atomic<bool> window_has_launches_{false};
  std::atomic<uint32_t> last_correlation_{0};
  std::atomic<uint64_t> delivered_{0}, records_{0}, unasked_records_{0};
  uint64_t delivered_before_window_ = 0;
  std::atomic<int> open_captures_{0};
  std::atomic<bool> switching_{false};
};

}  // namespace gpuprobe
