// The C interface that gpuprobe/engines/native.py calls. A count that is not known is -1.
#include "nvtx_emitter.h"
#include "recorder.h"
#include "step_pattern.h"

using namespace gpuprobe;

namespace {

// With `record --step`, NVTX ranges mark the steps instead.
template <class Body>
void mark(Body body) {
  guarded([&] {
    Recorder& recorder = PerProcess<Recorder>::get();
    if (recorder.settings.steps_from_ranges) return;
    if (under_nsys()) body(PerProcess<NvtxEmitter>::get());
    body(recorder);
  });
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Numbers come in an array, because ctypes takes longer over each argument than we do over a step.
// Returns whether the step is inside a timing window.
bool gpuprobe_step_begin(const int32_t (&numbers)[4]) {
  const auto [kind, requests, tokens, request_waiting] = numbers;
  Span step{};
  step.kind = StepKind(kind);
  step.requests = requests;
  step.tokens = tokens;
  step.request_waiting = int8_t(request_waiting);
  mark([&](auto& steps) { steps.begin_step(step); });
  const Recorder* recorder = PerProcess<Recorder>::existing();
  return recorder && recorder->timing.in_window();
}

// Until its end, this thread launches for that layer and operator.
void gpuprobe_mark_begin(int32_t layer, int32_t operator_) {
  begin_mark({uint16_t(layer >= 0 && layer < INT16_MAX ? layer + 1 : 0), uint8_t(operator_)});
}

void gpuprobe_mark_end() { end_mark(); }

// Until its end, this thread launches for that collective. `group` counts the facts' `groups`.
void gpuprobe_collective_begin(const int64_t (&numbers)[4]) {
  const auto [kind, group, bytes, style] = numbers;
  begin_collective(Collective(kind), group >= 0 && group < UINT16_MAX ? group + 1 : 0, bytes,
                   CallStyle(style));
}

void gpuprobe_collective_end() { end_collective(); }

void gpuprobe_expect_steps() {
  guarded([] {
    PerProcess<Recorder>::get().timing.expect_steps();
    PerProcess<Recorder>::get().start_keeper();
  });
}

// The wall clock minus the recording's time line.
int64_t gpuprobe_clock_offset() {
  int64_t offset = 0;
  guarded([&] { offset = PerProcess<Recorder>::get().clock.offset(); });
  return offset;
}

// What the engine chose for the open step: a path, padded tokens, tokens, and then the text of its
// reason, which may be empty. Known tokens replace the step's.
void gpuprobe_step_decide(const void* decision) {
  const auto* numbers = static_cast<const int32_t*>(decision);
  const int32_t declared_path = numbers[0], padded_tokens = numbers[1], tokens = numbers[2];
  const char* text = reinterpret_cast<const char*>(numbers + 3);
  const char* reason = *text ? text : nullptr;
  mark([&](auto& steps) { steps.decide_step(Path(declared_path), padded_tokens, reason, tokens); });
}

// The open step's context length, over all its requests.
void gpuprobe_step_context(const int64_t& tokens) {
  mark([&](auto& steps) { steps.set_context(tokens); });
}

void gpuprobe_draft_begin() {
  mark([](auto& steps) { steps.begin_draft(); });
}

void gpuprobe_draft_end() {
  mark([](auto& steps) { steps.end_draft(); });
}

void gpuprobe_step_end() {
  mark([](auto& steps) { steps.end_step(); });
}

// A JSON object of facts about this process. Later values replace earlier ones.
void gpuprobe_facts(const char* json) {
  guarded([&] {
    PerProcess<Recorder>::get().log.add_facts(json);
    if (under_nsys()) PerProcess<NvtxEmitter>::get().add_facts(json);
  });
}

// A sentence for the report's list of what could not be seen.
void gpuprobe_problem(const char* message) {
  guarded([&] { PerProcess<Recorder>::get().log.problem(message); });
}

// Lets the launcher refuse a pattern before the server starts.
int gpuprobe_step_pattern_is_valid(const char* pattern) {
  bool valid = false;
  guarded([&] {
    const StepPattern compiled(pattern);
    valid = true;
  });
  return valid;
}
}
#pragma GCC visibility pop
