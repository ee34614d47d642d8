#include "recorder.h"

#include <algorithm>
#include <utility>

#include "nvtx_emitter.h"

namespace gpuprobe {
namespace {

constexpr int64_t kSliceNs = 1'000'000'000;

// NCCL's range gives the size, and this thread's next NCCL kernel carries it. Within a group the
// launch comes after the ranges have closed, and may serve several of them.
struct PendingAllreduce {
  int64_t bytes;
  uint32_t communicator;
  bool present;
  bool size_missing;
};
thread_local PendingAllreduce pending_allreduce;

bool has_launches(const CountsRecord& counts) {
  return peek(counts.loose.kernels) || peek(counts.graph_launches) ||
         peek(counts.captured_launches);
}

}  // namespace

std::string stepped_aside_for(const std::string& profiler) {
  return "gpuprobe stepped aside for " + profiler +
         ", so launches were not watched. Give that profiler's trace instead.";
}

Recorder::Recorder()
    : settings(Settings::from_environment()),
      log(settings.folder, settings.timing, settings.size_cap),
      graphs(log),
      timing(log, clock, settings.timing, settings.record_budget) {
  if (const std::string facts = launcher_facts(); !facts.empty()) {
    log.append_text(TextKind::Facts, facts);
  }
  // The driver then loads nsys in our place. Under `record --nsys`, that is what was asked for.
  if (under_nsys() && variable("GPUPROBE_NSYS_STEPS").empty()) {
    log.problem(stepped_aside_for("Nsight Systems"));
    publish(log.header().watch, Watch::Refused);
  }
  if (settings.steps_from_ranges) timing.expect_steps();
  // Time 1 comes before every step on any clock.
  start_counts(1);
}

// CUPTI's clock is the wall clock too, so times from before it attached stay comparable.
void Recorder::follow_clock(ClockSource& source) {
  std::lock_guard lock(step_mutex_);
  if (!steps_) clock.restart();
  clock.follow(&source);
}

void Recorder::stop_watching() {
  // Launches since the last boundary may be undercounted already.
  if (!peek(log.header().watched_until)) publish(log.header().watched_until, counts().start);
}

// Counts find their step by time, so no two boundaries may share one.
int64_t Recorder::next_boundary() { return last_boundary_ = std::max(now(), last_boundary_ + 1); }

template <class Record>
CountsRecord* Recorder::new_counts(int64_t time) {
  Record fresh{};
  fresh.start = time;
  if (Record* stored = log.append(fresh)) return stored;
  if (!peek(log.header().watched_until)) publish(log.header().watched_until, time);
  return &unstored_counts_;
}

void Recorder::start_counts(int64_t time) {
  target_counts_ = new_counts<CountsRecord>(time);
  draft_counts_ = nullptr;
  draft_depth_ = 0;
  drafting_ = false;
  counts_.store(target_counts_, std::memory_order_release);
}

void Recorder::begin_step(StepRecord step) {
  end_step();
  // Before the step's start is taken: closing a window waits for the GPU.
  timing.step_begins(step.kind);
  pending_allreduce = {};
  std::lock_guard lock(step_mutex_);
  step.start = next_boundary();
  step.number = steps_++;
  step.traced = timing.in_window() ? Traced::Yes : Traced::No;
  open_step_ = log.append(step);
  start_counts(step.start);
}

void Recorder::decide_step(DeclaredPath path, int32_t padded_tokens, const char* reason,
                           int32_t tokens) {
  std::lock_guard lock(step_mutex_);
  if (!open_step_) return;
  open_step_->declared_path = path;
  open_step_->padded_tokens = padded_tokens;
  open_step_->reason = reason ? log.name_id(reason) : 0;
  if (tokens >= 0) open_step_->tokens = tokens;
}

void Recorder::begin_draft() {
  std::lock_guard lock(step_mutex_);
  if (!open_step_ || draft_depth_++ > 0) return;
  if (!draft_counts_) draft_counts_ = new_counts<DraftCountsRecord>(open_step_->start);
  open_step_->drafted = 1;
  drafting_ = true;
  counts_.store(draft_counts_, std::memory_order_release);
}

void Recorder::end_draft() {
  std::lock_guard lock(step_mutex_);
  if (draft_depth_ == 0 || --draft_depth_ > 0) return;
  drafting_ = false;
  counts_.store(target_counts_, std::memory_order_release);
}

void Recorder::end_step() {
  std::lock_guard lock(step_mutex_);
  if (!open_step_) return;
  const int64_t end = next_boundary();
  start_counts(end);
  publish(open_step_->end, end);
  open_step_ = nullptr;
}

void Recorder::answer_timing_requests() {
  if (settings.timing != TimingMode::Sampled) return;
  if (const auto steps = timing_requests_.poll()) timing.request_steps(*steps);
  publish(log.header().request_seen, timing_requests_.seen());
}

void Recorder::tick() {
  timing.tick();
  answer_timing_requests();
  std::lock_guard lock(step_mutex_);
  if (!open_step_ && has_launches(counts()) && now() - counts().start >= kSliceNs) {
    start_counts(next_boundary());
  }
}

bool Recorder::store_call(const Call& call, CallKind kind, const Kernel& kernel, uint32_t graph) {
  if (!call.start) return false;
  CallRecord record{};
  record.kind = kind;
  record.collective = kernel.collective;
  record.draft = drafting_.load(std::memory_order_relaxed);
  record.correlation = call.correlation;
  record.window = timing.window();
  record.start = call.start;
  record.end = now();
  record.allreduce_bytes = kernel.allreduce_bytes;
  record.graph = graph;
  record.communicator = kernel.communicator;
  if (kind == CallKind::Kernel || kind == CallKind::Graph) timing.launch_awaits_record();
  return log.append(record) != nullptr;
}

void Recorder::count_captured(const Call& call) {
  if (!store_call(call, CallKind::Captured)) add_to(counts().captured_launches, 1);
}

Kernel Recorder::identify(Handle function, const char* name) {
  const KernelClass found = classifier.classify(function, name);
  Kernel kernel{found.collective, -1};
  if (found.nccl) {
    const PendingAllreduce pending = std::exchange(pending_allreduce, {});
    if (pending.present && !pending.size_missing) kernel.allreduce_bytes = pending.bytes;
    kernel.communicator = pending.communicator;
  }
  return kernel;
}

void Recorder::count_kernel(Handle function, const char* name) noexcept {
  add_kernel(counts().loose, identify(function, name));
}

void Recorder::kernel_launched(const Call& call, Handle function, const char* name,
                               Handle capturing_graph, bool captured) {
  const Kernel kernel = identify(function, name);
  if (captured) {
    graphs.kernel_captured(capturing_graph, kernel);
    count_captured(call);
  } else if (!store_call(call, CallKind::Kernel, kernel)) {
    add_kernel(counts().loose, kernel);
  }
}

void Recorder::graph_launched(const Call& call, Handle executable, bool captured) {
  if (captured) return count_captured(call);
  const GraphRecord* graph = graphs.replayed(executable);
  if (store_call(call, CallKind::Graph, {}, graph ? graph->id : 0)) return;
  CountsRecord& current = counts();
  add_to(current.graph_launches, 1);
  if (graph && graph->sized) {
    add_contents(current.replayed, graph->contents);
    raise_to(current.largest_graph_kernels, graph->contents.kernels);
  } else {
    add_to(current.unsized_graph_launches, 1);
  }
}

void Recorder::memory_call_made(const Call& call) { store_call(call, CallKind::Memory); }

void Recorder::nccl_allreduce_called(int64_t bytes, uint32_t communicator) {
  const int64_t known_bytes = std::max<int64_t>(bytes, 0);
  pending_allreduce.present = true;
  pending_allreduce.communicator = communicator;
  pending_allreduce.size_missing |= bytes < 0;
  pending_allreduce.bytes += known_bytes;
  add_to(counts().nccl_allreduce_calls, 1);
  add_to(counts().nccl_allreduce_bytes, known_bytes);
}

}  // namespace gpuprobe
