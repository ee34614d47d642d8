#pragma once

#include <functional>
#include <string>

#include "format.h"

namespace gpuprobe {

// Bounds the capture of `record --nsys` by steps. nsys ends it by the range of one process alone,
// so the first to arrive takes that part, and says how far it is by files in the run's nsys folder.
class NsysCapture {
 public:
  using Action = std::function<void()>;

  NsysCapture();
  // Call as each step begins. Returns whether that step is one to capture.
  bool advance(StepKind kind, const Action& open_range, const Action& close_range);

 private:
  bool create(const char* marker) const;
  void await(const char* marker) const;

  std::string folder_;
  uint64_t first_step_ = 0;
  uint64_t step_count_ = 0;  // 0: all, as under someone else's nsys
  uint64_t steps_begun_ = 0;
  bool joined_ = false;
  bool leads_ = false;
};

}  // namespace gpuprobe
