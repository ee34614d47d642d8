#include "clock.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <ctime>

namespace gpuprobe {
namespace {

constexpr int64_t kSmallestStepNs = 1'000'000;
constexpr size_t kMostStepsKept = 256;

int64_t read(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

// Wall minus steady time. NTP's slewing moves both clocks alike, so only a step changes it. The
// thread may be preempted between two readings, so the closest of several counts.
int64_t measure_lead() {
  int64_t lead = 0, least_doubt = INT64_MAX;
  for (int attempt = 0; attempt < 5; ++attempt) {
    const int64_t before = read(CLOCK_MONOTONIC), wall = read(CLOCK_REALTIME);
    if (const int64_t doubt = read(CLOCK_MONOTONIC) - before; doubt < least_doubt) {
      least_doubt = doubt;
      lead = wall - before - doubt / 2;
    }
  }
  return lead;
}

}  // namespace

int64_t realtime_ns() { return read(CLOCK_REALTIME); }

std::string boot_name() {
  char id[36];
  const int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
  if (fd < 0) return "";
  const bool whole = ::read(fd, id, sizeof(id)) == sizeof(id);
  close(fd);
  struct stat time_namespace{};
  stat("/proc/self/ns/time", &time_namespace);
  return whole ? std::string(id, sizeof(id)) + "/" + std::to_string(time_namespace.st_ino) : "";
}

Clock::Clock(std::optional<int64_t> lead) : lead_(lead ? *lead : measure_lead()) { offset(); }

int64_t Clock::offset() {
  const int64_t known = offset_.load(std::memory_order_relaxed);
  // The coarse clocks cost a fifth as much, and mislead only when a tick falls between them.
  const int64_t coarse = read(CLOCK_REALTIME_COARSE) - read(CLOCK_MONOTONIC_COARSE);
  if (std::abs(coarse - lead_ - known) < kSmallestStepNs) return known;
  std::lock_guard lock(mutex_);
  if (const int64_t found = measure_lead() - lead_; std::abs(found - offset_) >= kSmallestStepNs) {
    if (steps_.size() == kMostStepsKept) steps_.erase(steps_.begin() + kMostStepsKept / 2);
    steps_.push_back({read(CLOCK_MONOTONIC) + lead_, found});
    offset_ = found;
  }
  return offset_;
}

std::vector<ClockStep> Clock::steps() {
  offset();
  std::lock_guard lock(mutex_);
  return steps_;
}

int64_t Clock::now() {
  ClockSource* source = source_.load(std::memory_order_acquire);
  // In this order, so that a step in between is caught.
  const int64_t time = source ? source->now() : 0;
  return offset() == 0 && source ? time : steady_now();
}

int64_t Clock::steady_now() const { return read(CLOCK_MONOTONIC) + lead_; }

}  // namespace gpuprobe
