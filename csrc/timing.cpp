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
// No wait for another thread of ours is unbounded.
constexpr auto kPatience = 2s;

}  // namespace

Timing::Timing(Log& log, TimingMode mode, uint64_t record_budget)
    : log_(log),
      mode_(mode),
      record_budget_(record_budget              ? record_budget
                     : mode == TimingMode::Full ? kFullBudget
                                                : kSampledBudget) {}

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
  std::lock_guard lock(mutex_);
  tracer_ = &tracer;
  tracing_ = true;
  if (!tracer.enable()) return give_up();
  follow_policy();
}

void Timing::step_begins(StepKind kind) {
  if (mode_ != TimingMode::Sampled || finished_) return;
  std::lock_guard lock(mutex_);
  policy_.advance(kind);
  if (tracer_ && !finished_) follow_policy();
}

void Timing::follow_policy() {
  const bool wanted = mode_ == TimingMode::Full || policy_.inside();
  if (wanted == in_window()) return;
  outside_captures([&] { wanted ? open_window() : close_window(); });
}

void Timing::open_window() {
  if (!tracing_) {
    tracing_ = true;
    if (!tracer_->enable()) return give_up();
  }
  window_ += 1;
  window_start_ = tracer_->now();
  in_window_ = true;
}

// Disabling while kernels run spoils their end times, so wait for them first.
void Timing::close_window() {
  if (!tracer_->synchronize() || !tracer_->flush(false)) return give_up();
  stop_tracing();
}

// Records that arrive after this may be spoiled, and are discarded.
void Timing::stop_tracing() {
  in_window_ = false;
  if (tracing_) tracer_->disable();
  tracing_ = false;
}

void Timing::give_up() {
  stop_tracing();
  finished_ = true;
}

void Timing::tick() {
  std::lock_guard lock(mutex_);
  if (!tracing_ || finished_) return;
  outside_captures([&] {
    if (log_.full()) return give_up();
    if (delivered_ >= record_budget_) {
      log_.problem("Timing stopped at its budget of " + std::to_string(record_budget_) +
                   " GPU records; launches were still counted.");
      return give_up();
    }
    if (in_window()) {
      // Workers end by SIGKILL, which loses whatever CUPTI still holds.
      if (!tracer_->flush(false)) give_up();
    } else if (delivered_ >= record_budget_ / kStartupShareOfBudget) {
      stop_tracing();
    }
  });
}

void Timing::process_exits() {
  std::unique_lock lock(mutex_, std::chrono::system_clock::now() + kPatience);
  if (finished_.exchange(true) || !lock || !in_window()) return;
  tracer_->flush(true);
}

void Timing::tracer_died() {
  finished_ = true;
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
