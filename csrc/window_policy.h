#pragma once

#include "format.h"

namespace gpuprobe {

// Which steps are timed in sampled mode. It sees only the sequence of working steps, and is told of
// other windows by the number of a step that is yet to come, so ranks agree.
class WindowPolicy {
 public:
  static constexpr int64_t kFirstWindowDecodeSteps = 20;
  // Ends the first window on a server that never decodes.
  static constexpr int64_t kFirstWindowMaxSteps = 400;
  // The first window holds a server's coldest steps.
  static constexpr int64_t kWarmWindowStart = 200, kWarmWindowSteps = 11;
  // Five steps, after one that may queue behind unrecorded work.
  static constexpr int64_t kWindowSteps = 6;
  static constexpr int64_t kInitialInterval = 2000;
  // The interval doubles, so that the budget of records lasts for months.
  static constexpr int64_t kWindowsPerDoubling = 8;

  // Call as each step begins. An empty step stays with the one before it.
  Cause advance(StepKind kind, int64_t step_number);

  // Times `steps` steps from `start`, or fewer once `decode_steps` have followed the first. It
  // takes the place of any earlier request.
  void ask(uint32_t request, int64_t start, int64_t steps, int64_t decode_steps);
  void decline(uint32_t request, Answer answer);
  void time_change(int64_t start) { change_start_ = start; }

  const Progress& progress() const { return progress_; }

 private:
  bool is_scheduled(int64_t number, bool is_decode);
  bool is_asked(int64_t number, bool is_decode, int64_t step_number);

  Progress progress_{0, 0, 0, 0, Answer::None, -1, -1};
  Cause cause_ = Cause::None;
  int64_t first_window_decode_steps_ = 0;
  int64_t later_windows_ = 0;
  int64_t next_start_ = kInitialInterval;
  int64_t asked_start_ = 0, asked_steps_ = 0, asked_decode_steps_ = 0;
  int64_t change_start_ = -kWindowSteps;
};

}  // namespace gpuprobe
