#pragma once

#include <atomic>
#include <mutex>

#include "clock.h"
#include "log.h"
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
  Timing(Log& log, Clock& clock, TimingMode mode, uint64_t record_budget);

  void attach(Tracer& tracer);
  // Steps will come, so a long start-up is not a program that marks none.
  void expect_steps() { steps_expected_ = true; }
  // On the launching thread, outside any CUPTI callback.
  void step_begins(StepKind kind);
  // In sampled mode, makes a window of the next steps that are not empty.
  void request_steps(uint64_t steps);
  // On our own thread, ten times a second.
  void tick();
  void process_exits();
  // Leaves the tracer off and holding no buffer of ours, for another profiler to take.
  void release_tracer();
  // CUPTI has shut itself down and must not be called again. Safe inside a callback.
  void tracer_died();

  // Synchronising would invalidate a capture, so windows and captures exclude each other.
  void capture_begins();
  void capture_ends() { open_captures_ -= 1; }
  bool capture_is_open() const { return open_captures_ > 0; }

  bool in_window() const { return in_window_.load(std::memory_order_relaxed); }
  uint32_t window() const { return window_.load(std::memory_order_relaxed); }
  // On CUPTI's threads. Takes no lock, since a flush that holds ours waits for them.
  bool wants(int64_t start, int64_t end);
  // Whether records that arrive now have times that match ours. Ends timing if not.
  bool clocks_agree();
  void launch_awaits_record() { window_has_launches_.store(true, std::memory_order_relaxed); }
  void count_delivered(uint64_t records) { delivered_ += records; }

 private:
  template <class Action>
  void outside_captures(Action action);
  bool needs_switching() const;
  void switch_tracing();
  void open_window();
  void close_window();
  void stop_tracing();
  void check_budget();

  Log& log_;
  Clock& clock_;
  const TimingMode mode_;
  const uint64_t record_budget_;

  std::mutex policy_mutex_;
  WindowPolicy policy_;

  // Held across calls into CUPTI, so a step takes it only when it has something to switch.
  std::timed_mutex tracer_mutex_;
  std::atomic<Tracer*> tracer_{nullptr};
  int ticks_waiting_to_stop_ = 0;

  std::atomic<bool> window_wanted_;
  std::atomic<bool> given_up_{false};
  std::atomic<bool> tracer_stuck_{false};
  std::atomic<bool> steps_expected_{false};
  std::atomic<bool> tracing_{false};
  std::atomic<bool> in_window_{false};
  std::atomic<uint32_t> window_{0};
  std::atomic<int64_t> window_start_{0};
  std::atomic<bool> window_has_launches_{false};
  std::atomic<uint64_t> delivered_{0};
  uint64_t delivered_before_window_ = 0;
  std::atomic<int> open_captures_{0};
  std::atomic<bool> switching_{false};
};

}  // namespace gpuprobe
