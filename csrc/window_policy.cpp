#include "window_policy.h"

#include "tally.h"

namespace gpuprobe {

Cause WindowPolicy::advance(StepKind kind, int64_t step_number) {
  if (kind == StepKind::Empty) return cause_;
  const int64_t number = progress_.working_steps++;
  progress_.decode_steps += decodes(kind);
  progress_.dummy_steps += kind == StepKind::Dummy;
  cause_ = is_scheduled(number, decodes(kind)) ? Cause::Scheduled : Cause::None;
  if (number >= change_start_ && number < change_start_ + kWindowSteps) cause_ = Cause::Change;
  if (is_asked(number, decodes(kind), step_number)) cause_ = Cause::Asked;
  return cause_;
}

bool WindowPolicy::is_scheduled(int64_t number, bool is_decode) {
  if (first_window_decode_steps_ < kFirstWindowDecodeSteps && number < kFirstWindowMaxSteps) {
    first_window_decode_steps_ += number > 0 && is_decode;
    return true;
  }
  if (number == next_start_ + kWindowSteps) {
    next_start_ += kInitialInterval << (++later_windows_ / kWindowsPerDoubling);
  }
  return number >= next_start_ ||
         (number >= kWarmWindowStart && number < kWarmWindowStart + kWarmWindowSteps);
}

bool WindowPolicy::is_asked(int64_t number, bool is_decode, int64_t step_number) {
  if (progress_.answer != Answer::Accepted || number < asked_start_) return false;
  if (number == asked_start_) progress_.first_asked_step = step_number;
  progress_.last_asked_step = step_number;
  const bool has_enough = number > asked_start_ && is_decode && --asked_decode_steps_ == 0;
  if (has_enough || number + 1 >= asked_start_ + asked_steps_) progress_.answer = Answer::Done;
  return true;
}

void WindowPolicy::ask(uint32_t request, int64_t start, int64_t steps, int64_t decode_steps) {
  decline(request, start < progress_.working_steps ? Answer::Late : Answer::Accepted);
  asked_start_ = start;
  asked_steps_ = steps;
  asked_decode_steps_ = decode_steps;
}

void WindowPolicy::decline(uint32_t request, Answer answer) {
  progress_.request = request;
  progress_.answer = answer;
  progress_.first_asked_step = progress_.last_asked_step = -1;
}

}  // namespace gpuprobe
