#pragma once

#include "format.h"

namespace gpuprobe {

// Which steps are timed in sampled mode. It sees only the sequence of steps, so ranks agree.
class WindowPolicy {
 public:
  static constexpr uint64_t kFirstWindowDecodeSteps = 20;
  // Ends the first window on a server that never decodes.
  static constexpr uint64_t kFirstWindowMaxSteps = 400;
  // Five steps, after one that may queue behind unrecorded work.
  static constexpr uint64_t kWindowSteps = 6;
  static constexpr uint64_t kInitialInterval = 2000;
  // The interval doubles, so that the budget of records lasts through a long run.
  static constexpr uint64_t kWindowsPerDoubling = 32;

  // Call as each step begins.
  void advance(StepKind kind) {
    if (kind == StepKind::Empty) return;
    inside_request_ = requested_steps_ > 0;
    requested_steps_ -= inside_request_;
    const uint64_t number = steps_++;
    if (decode_steps_ < kFirstWindowDecodeSteps && number < kFirstWindowMaxSteps) {
      decode_steps_ += number > 0 && (kind == StepKind::Decode || kind == StepKind::Unknown);
      inside_ = true;
      return;
    }
    if (number == next_start_ + kWindowSteps) {
      next_start_ += kInitialInterval << (++later_windows_ / kWindowsPerDoubling);
    }
    inside_ = number >= next_start_;
  }

  // The next steps are timed too, in place of any asked for before. The schedule goes on.
  void request(uint64_t steps) { requested_steps_ = steps; }

  bool inside() const { return inside_ || inside_request_; }

 private:
  uint64_t steps_ = 0;
  uint64_t decode_steps_ = 0;
  uint64_t later_windows_ = 0;
  uint64_t next_start_ = kInitialInterval;
  uint64_t requested_steps_ = 0;
  bool inside_ = false;
  bool inside_request_ = false;
};

}  // namespace gpuprobe
