#pragma once

#include <bitset>
#include <map>
#include <vector>

#include "format.h"

namespace gpuprobe {

// Notices that decode has changed, so that the steps around that are kept and some are timed.
// What a report says of changes it finds for itself, in those steps.
class ChangeWatch {
 public:
  struct Notice {
    int64_t spans_before = 0, spans_after = 0;  // to keep
    bool wants_timing = false;
  };

  // For each settled step.
  Notice see(const Span& step);

 private:
  static constexpr size_t kRecentSteps = 200;
  struct Usual {
    std::vector<int64_t> first_periods;
    double period = 0;
  };

  Notice see_path(const Span& step);
  Notice see_period(const Span& step);
  void forget_periods();

  Path path_ = Path::Unknown, settled_path_ = Path::Unknown, timed_path_ = Path::Unknown;
  int64_t steps_on_path_ = 0;
  std::map<int, Usual> by_batch_;
  std::bitset<kRecentSteps> slower_, faster_;
};

}  // namespace gpuprobe
