#include "clock.h"

#include <cstdlib>
#include <ctime>

namespace gpuprobe {
namespace {

constexpr int64_t kSmallestStepNs = 1'000'000;

int64_t read(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

struct Bounds {
  int64_t low, high;
};

// The thread may be preempted between two readings, so the lead is known only within bounds.
Bounds measure_lead() {
  const int64_t before = read(CLOCK_MONOTONIC);
  const int64_t wall = read(CLOCK_REALTIME);
  return {wall - read(CLOCK_MONOTONIC), wall - before};
}

}  // namespace

int64_t realtime_ns() { return read(CLOCK_REALTIME); }

Clock::Clock() { restart(); }

void Clock::restart() {
  Bounds best = measure_lead();
  for (int attempt = 0; attempt < 4; ++attempt) {
    const Bounds next = measure_lead();
    if (next.high - next.low < best.high - best.low) best = next;
  }
  lead_ = best.low;
  stepped_ = false;
}

bool Clock::was_stepped() {
  if (stepped_.load(std::memory_order_relaxed)) return true;
  const int64_t lead = lead_.load(std::memory_order_relaxed);
  // The coarse clocks cost a fifth as much, and mislead only when a tick falls between them.
  const int64_t coarse = read(CLOCK_REALTIME_COARSE) - read(CLOCK_MONOTONIC_COARSE);
  if (std::abs(coarse - lead) < kSmallestStepNs) return false;
  const Bounds now = measure_lead();
  if (now.low < lead + kSmallestStepNs && now.high > lead - kSmallestStepNs) return false;
  return stepped_ = true;
}

int64_t Clock::now() {
  if (ClockSource* source = source_.load(std::memory_order_acquire)) {
    // In this order, so that a step in between is caught.
    const int64_t time = source->now();
    if (!was_stepped()) return time;
  }
  return read(CLOCK_MONOTONIC) + lead_.load(std::memory_order_relaxed);
}

}  // namespace gpuprobe
