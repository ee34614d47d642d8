#include "timing.h"

#include <algorithm>
#include <chrono>
#include <thread>

namespace gpuprobe {
namespace {

using namespace std::chrono_literals;

// CUPTI 13.0 has been reported to give zero timestamps after about 25 million records.
constexpr uint64_t kFullBudget = 20'000'000;
constexpr uint64_t kSampledBudget = 8'000'000;
// Sampled mode traces start-up too, and discards it: graphs instantiated before tracing began may
// be under-reported. That has a budget of the same size to itself, or this share of one in a
// program that may mark no steps, and so stay in start-up for good.
constexpr uint64_t kShareWithNoSteps = 4;
// How long the program's threads wait for ours, which may be stuck inside CUPTI.
constexpr auto kPatience = 2000ms;
// Under pipeline parallelism the GPU may be waiting for something that the next step brings about.
constexpr auto kPatienceWithTheGpu = 250ms;
constexpr int kTicksToWaitForAStep = 30, kTicksToDrain = 20;

}  // namespace

Timing::Timing(Log& log, Clock& clock, TimedWork& work, TimingMode mode, uint64_t record_budget)
    : log_(log),
      clock_(clock),
      work_(work),
      mode_(mode),
      record_budget_(record_budget              ? record_budget
                     : mode == TimingMode::Full ? kFullBudget
                                                : kSampledBudget),
      wanted_(mode == TimingMode::Full ? Cause::Scheduled : Cause::None) {}

template <class Action>
void Timing::outside_captures(Action action) {
  switching_ = true;
  struct Done {
    std::atomic<bool>& switching;
    ~Done() { switching = false; }
  } done{switching_};
  if (open_captures_ == 0) action();
}

void Timing::capture_begins() {
  open_captures_ += 1;
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (switching_ && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(100us);
  }
}

void Timing::attach(Tracer& tracer) {
  if (mode_ == TimingMode::Off) return;
  std::lock_guard lock(tracer_mutex_);
  tracer_ = &tracer;
  tracing_ = true;
  given_up_ = !tracer.enable();
  switch_tracing();
}

Cause Timing::step_begins(StepKind kind, int64_t step_number) {
  std::unique_lock policy_lock(policy_mutex_);
  Cause cause = policy_.advance(kind, step_number);
  policy_lock.unlock();
  if (mode_ == TimingMode::Full) {
    cause = std::max(cause, Cause::Scheduled);
  } else if (cause != Cause::None && cause != Cause::Asked && !in_window() &&
             unasked_budget_is_spent()) {
    cause = Cause::None;
  }
  wanted_.store(cause, std::memory_order_relaxed);
  if (needs_switching() && !tracer_stuck_) {
    if (const auto lock = lock_within(tracer_mutex_, kPatience)) {
      switch_tracing();
    } else {
      log_.problem(
          "Timing stopped, and launches were still counted: a CUPTI flush did not return.");
      tracer_stuck_ = given_up_ = true;
      in_window_ = false;
    }
  }
  if (!in_window()) return Cause::None;
  if (cause == Cause::Asked) window_was_asked_ = true;
  return std::max(cause, Cause::Scheduled);
}

void Timing::ask(uint32_t request, int64_t start, int64_t steps, int64_t decode_steps) {
  std::lock_guard lock(policy_mutex_);
  if (!steps) return policy_.decline(request, Answer::None);
  if (!tracer_ || given_up_) return policy_.decline(request, Answer::Refused);
  policy_.ask(request, start, steps, decode_steps);
}

bool Timing::may_time_changes() const {
  return mode_ == TimingMode::Sampled && tracer_ && !given_up_ && !unasked_budget_is_spent();
}

void Timing::time_change(int64_t start) {
  std::lock_guard lock(policy_mutex_);
  policy_.time_change(start);
}

Progress Timing::progress() {
  std::lock_guard lock(policy_mutex_);
  return policy_.progress();
}

bool Timing::needs_switching() {
  if (!tracer_ || wait_ == Wait::Pending) return false;
  if (wait_ != Wait::None) return true;
  if (given_up_) return tracing_;
  return (wanted_ != Cause::None) != in_window() || (in_window() && !clock_held());
}

void Timing::switch_tracing() {
  outside_captures([&] {
    if (!needs_switching()) return;
    if (in_window() || wait_ != Wait::None || given_up_) close_window();
    if (wanted_ != Cause::None && !given_up_ && wait_ == Wait::None) open_window();
  });
}

// Disabling while kernels run spoils their end times, so tracing stays on until they have finished.
// If that takes long the step goes on, and a later one comes back to this.
void Timing::close_window() {
  Tracer* tracer = tracer_;
  if (tracer && in_window()) wait_for_gpu(*tracer);
  if (wait_ == Wait::Pending) {
    ticks_left_to_drain_ = kTicksToDrain;
    in_window_ = false;
    return;
  }
  if (const Wait wait = wait_.exchange(Wait::None); tracer && wait != Wait::None) {
    if (wait == Wait::Failed || !tracer->flush(false)) {
      given_up_ = true;
    } else if (in_window() && window_has_launches_ && delivered_ == delivered_before_window_) {
      given_up_ = true;
      log_.problem(
          "Timing stopped, and launches were still counted: the launches of a timing window "
          "yielded no GPU record. Another profiler may have taken CUPTI's records.");
    }
  }
  stop_tracing();
  work_.hurry();
}

void Timing::wait_for_gpu(Tracer& tracer) {
  std::unique_lock lock(wait_mutex_);
  start_thread("gpuprobe-wait", [this, &tracer] {
    bool succeeded = false;
    try {
      succeeded = tracer.synchronize();
    } catch (...) {
      log_.lose(Loss::Internal);
    }
    std::lock_guard own_lock(wait_mutex_);
    wait_ = succeeded ? Wait::Succeeded : Wait::Failed;
    wait_ended_.notify();
  });
  wait_ = Wait::Pending;
  wait_ended_.wait(lock, kPatienceWithTheGpu, [&] { return wait_ != Wait::Pending; });
}

void Timing::open_window() {
  Tracer* tracer = tracer_;
  if (!tracer || (!tracing_.exchange(true) && !tracer->enable())) {
    given_up_ = true;
    return stop_tracing();
  }
  ticks_left_to_drain_ = 0;
  window_ += 1;
  window_clock_offset_ = clock_.offset();
  window_start_ = clock_.now();
  window_was_asked_ = window_has_launches_ = false;
  delivered_before_window_ = delivered_;
  work_.open({window_, wanted_, window_start_, std::max<int64_t>(progress().working_steps - 1, 0)});
  in_window_ = true;
}

// Records of kernels that are still running may be spoiled, and are discarded.
void Timing::stop_tracing() {
  in_window_ = false;
  ticks_waiting_to_stop_ = 0;
  if (wait_ == Wait::Pending) ticks_left_to_drain_ = 0;
  Tracer* tracer = tracer_;
  if (tracing_.exchange(false) && tracer) tracer->disable();
}

void Timing::check_budget() {
  if (records_ >= record_budget_ && !given_up_.exchange(true)) {
    log_.problem("Timing stopped at its budget of " + std::to_string(record_budget_) +
                 " GPU records; launches were still counted.");
  } else if (mode_ == TimingMode::Sampled && !given_up_ && unasked_budget_is_spent()) {
    log_.problem(
        "Automatic timing stopped, because it has used half of the budget of GPU records. "
        "`gpuprobe time` can use the rest.");
  }
}

void Timing::tick() {
  std::lock_guard lock(tracer_mutex_);
  Tracer* tracer = tracer_;
  if (!tracer) return;
  check_budget();
  const uint64_t start_up_budget = record_budget_ / (steps_expected_ ? 1 : kShareWithNoSteps);
  const bool is_overdue = given_up_ || (window_ == 0 && delivered_ >= start_up_budget) ||
                          (!in_window() && wait_ != Wait::None);
  // Stopping is left to the next step's own thread, unless none comes or a capture never ends.
  if (tracing_ && is_overdue && ++ticks_waiting_to_stop_ > kTicksToWaitForAStep) {
    return stop_tracing();
  }
  // Workers end by SIGKILL, which loses whatever CUPTI still holds.
  outside_captures([&] {
    const bool expects_records = in_window() || ticks_left_to_drain_ > 0;
    if (expects_records && !given_up_ && !tracer->flush(false)) given_up_ = true;
  });
  if (!tracing_ && ticks_left_to_drain_ > 0) ticks_left_to_drain_ -= 1;
}

void Timing::process_exits() {
  const auto lock = lock_within(tracer_mutex_, kPatience);
  Tracer* tracer = tracer_.exchange(nullptr);
  if (lock && tracer && (in_window() || ticks_left_to_drain_ > 0)) tracer->flush(true);
}

void Timing::release_tracer() {
  const auto lock = lock_within(tracer_mutex_, kPatience);
  if (Tracer* tracer = tracer_; lock && tracer) {
    outside_captures([&] { close_window(); });
    stop_tracing();
    tracer->flush(true);
  }
  tracer_died();
}

void Timing::tracer_died() {
  tracer_ = nullptr;
  in_window_ = false;
}

// CUPTI places GPU times between readings of the wall clock, so a step bends those around it.
bool Timing::clock_held() {
  if (!(in_window() || ticks_left_to_drain_ > 0) || clock_.offset() == window_clock_offset_) {
    return true;
  }
  log_.problem(
      "In a timing window the wall clock was stepped, and CUPTI's GPU times follow it, so some of "
      "that window's steps have no times.");
  return false;
}

void Timing::store(CallRecord call) {
  call.window = window();
  last_correlation_.store(call.correlation, std::memory_order_relaxed);
  if (call.kind <= CallKind::Graph) window_has_launches_.store(true, std::memory_order_relaxed);
  if (!work_.add(call)) log_.lose(Loss::TimingUnstored);
}

bool Timing::admit(OperationRecord& operation, bool clock_held) {
  const bool has_times = clock_held && operation.start > 0 && operation.end >= operation.start;
  const int64_t offset = window_clock_offset_.load(std::memory_order_relaxed);
  operation.start -= offset;
  operation.end -= offset;
  operation.window = window();
  const bool is_expected = in_window() || (ticks_left_to_drain_ > 0 &&
                                           int32_t(last_correlation_ - operation.correlation) >= 0);
  if (!is_expected || (has_times && operation.start < window_start_)) {
    log_.lose(Loss::OutsideWindow);
    return false;
  }
  if (!has_times) log_.lose(Loss::BadTimestamp);
  return has_times;
}

void Timing::store(const TimedOperations& timed, uint64_t delivered) {
  const std::vector<OperationRecord>& operations = timed.operations;
  if (!work_.add(timed)) log_.lose(Loss::TimingUnstored, operations.size());
  delivered_ += delivered;
  records_ += operations.size();
  if (!window_was_asked_) unasked_records_ += operations.size();
}

}  // namespace gpuprobe
