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
// be under-reported. A program that marks no steps stays in start-up, hence a limit of its own.
constexpr uint64_t kStartupShareOfBudget = 4;
// How long the program's threads wait for ours, which may be stuck inside CUPTI.
constexpr auto kPatience = 2s;
constexpr int kTicksToWaitForAStep = 30;

}  // namespace

Timing::Timing(Log& log, Clock& clock, TimingMode mode, uint64_t record_budget)
    : log_(log),
      clock_(clock),
      mode_(mode),
      record_budget_(record_budget              ? record_budget
                     : mode == TimingMode::Full ? kFullBudget
                                                : kSampledBudget),
      window_wanted_(mode == TimingMode::Full) {}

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
  if (!clocks_agree()) return;
  tracer_ = &tracer;
  tracing_ = true;
  given_up_ = !tracer.enable();
  switch_tracing();
}

void Timing::step_begins(StepKind kind) {
  if (mode_ == TimingMode::Sampled) {
    std::lock_guard lock(policy_mutex_);
    policy_.advance(kind);
    window_wanted_ = policy_.inside();
  }
  if (!needs_switching() || tracer_stuck_) return;
  const std::unique_lock lock(tracer_mutex_, std::chrono::system_clock::now() + kPatience);
  if (lock) return switch_tracing();
  log_.problem("Timing stopped, and launches were still counted: a CUPTI flush did not return.");
  tracer_stuck_ = given_up_ = true;
  in_window_ = false;
}

void Timing::request_steps(uint64_t steps) {
  std::lock_guard lock(policy_mutex_);
  policy_.request(steps);
}

bool Timing::needs_switching() const {
  return tracer_ && (given_up_ ? tracing_.load() : window_wanted_ != in_window());
}

void Timing::switch_tracing() {
  outside_captures([&] {
    if (!needs_switching()) return;
    if (window_wanted_ && !given_up_) return open_window();
    close_window();
    stop_tracing();
  });
}

// Disabling while kernels run spoils their end times, so wait for them first.
void Timing::close_window() {
  Tracer* tracer = tracer_;
  if (!tracer || !in_window()) return;
  if (!(tracer->synchronize() && tracer->flush(false))) {
    given_up_ = true;
  } else if (window_has_launches_ && delivered_ == delivered_before_window_) {
    given_up_ = true;
    log_.problem(
        "Timing stopped, and launches were still counted: the launches of a timing window yielded "
        "no GPU record. Another profiler may have taken CUPTI's records.");
  }
}

void Timing::open_window() {
  Tracer* tracer = tracer_;
  if (!tracer || (!tracing_.exchange(true) && !tracer->enable())) {
    given_up_ = true;
    return stop_tracing();
  }
  window_ += 1;
  window_start_ = clock_.now();
  window_has_launches_ = false;
  delivered_before_window_ = delivered_;
  in_window_ = true;
}

// Records that arrive after this may be spoiled, and are discarded.
void Timing::stop_tracing() {
  in_window_ = false;
  ticks_waiting_to_stop_ = 0;
  Tracer* tracer = tracer_;
  if (tracing_.exchange(false) && tracer) tracer->disable();
}

void Timing::check_budget() {
  if (log_.full()) given_up_ = true;
  clocks_agree();
  if (delivered_ >= record_budget_ && !given_up_.exchange(true)) {
    log_.problem("Timing stopped at its budget of " + std::to_string(record_budget_) +
                 " GPU records; launches were still counted.");
  }
}

void Timing::tick() {
  std::lock_guard lock(tracer_mutex_);
  Tracer* tracer = tracer_;
  if (!tracer || !tracing_) return;
  check_budget();
  const bool marks_no_steps =
      !steps_expected_ && !in_window() && delivered_ >= record_budget_ / kStartupShareOfBudget;
  // Stopping is left to the next step's own thread, unless none comes or a capture never ends.
  if ((given_up_ || marks_no_steps) && ++ticks_waiting_to_stop_ > kTicksToWaitForAStep) {
    return stop_tracing();
  }
  // Workers end by SIGKILL, which loses whatever CUPTI still holds.
  outside_captures([&] {
    if (in_window() && !given_up_ && !tracer->flush(false)) given_up_ = true;
  });
}

void Timing::process_exits() {
  const std::unique_lock lock(tracer_mutex_, std::chrono::system_clock::now() + kPatience);
  Tracer* tracer = tracer_.exchange(nullptr);
  if (lock && tracer && in_window()) tracer->flush(true);
}

void Timing::release_tracer() {
  const std::unique_lock lock(tracer_mutex_, std::chrono::system_clock::now() + kPatience);
  if (Tracer* tracer = tracer_; lock && tracer) {
    outside_captures([&] { close_window(); });
    stop_tracing();
    tracer->flush(true);
  }
  tracer_died();
}

// CUPTI places GPU times between readings of the wall clock, so a step may bend all later ones.
bool Timing::clocks_agree() {
  if (!clock_.was_stepped()) return true;
  if (!given_up_.exchange(true)) {
    log_.problem(
        "Timing stopped, and launches were still counted: the wall clock was stepped, and CUPTI's "
        "GPU times follow it.");
  }
  return false;
}

void Timing::tracer_died() {
  tracer_ = nullptr;
  in_window_ = false;
}

bool Timing::wants(int64_t start, int64_t end) {
  if (!in_window() || (start > 0 && start < window_start_)) {
    log_.lose(Loss::OutsideWindow);
    return false;
  }
  if (start <= 0 || end < start) {
    log_.lose(Loss::BadTimestamp);
    return false;
  }
  return true;
}

}  // namespace gpuprobe
