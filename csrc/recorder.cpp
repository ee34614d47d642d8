#include "recorder.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "nvtx_emitter.h"

namespace gpuprobe {
namespace {

using namespace std::chrono_literals;

constexpr int64_t kLongestSpanBetweenStepsNs = 1'000'000'000;
constexpr auto kKeepersInterval = 100ms, kPatienceAtExit = 2000ms;

// By whole words, since a pair of counters carries from one into the other when it wraps.
Contents difference(const Contents& now, const Contents& before) {
  uint64_t words[2][sizeof(Contents) / 8];
  memcpy(words[0], &now, sizeof(now));
  memcpy(words[1], &before, sizeof(before));
  for (size_t index = 0; index < std::size(words[0]); ++index) words[0][index] -= words[1][index];
  Contents result;
  memcpy(&result, words[0], sizeof(result));
  return result;
}

Span span_between_steps(int64_t serial, int64_t next_step, int64_t start) {
  Span span{};
  span.serial = serial;
  span.number = next_step;
  span.start = start;
  span.period = span.requests = span.tokens = span.padded_tokens = span.request_waiting = -1;
  return span;
}

}  // namespace

std::string stepped_aside_for(const std::string& profiler) {
  return "gpuprobe stepped aside for " + profiler +
         ", so launches were not watched. Give that profiler's trace instead.";
}

Recorder::Recorder() {
  if (const std::string facts = launcher_facts(); !facts.empty()) log.add_facts(facts);
  // The driver then loads nsys in our place. Under `record --nsys`, that is what was asked for.
  if (under_nsys() && variable("GPUPROBE_NSYS_STEPS").empty()) {
    log.problem(stepped_aside_for("Nsight Systems"));
    set_watch(Watch::Refused);
  }
  if (settings.steps_from_ranges) timing.expect_steps();
  // Time 1 comes before every step on any clock.
  open_ = span_between_steps(0, 0, 1);
}

void Recorder::set_watch(Watch watch) {
  publish(log.header().watch, watch);
  log.save_header();
}

void Recorder::stop_watching() {
  // Launches since the last boundary may be undercounted already.
  if (!peek(log.header().watched_until)) publish(log.header().watched_until, open_since_.load());
  log.save_header();
}

void Recorder::start_keeper() {
  if (keeper_started_.load(std::memory_order_relaxed) || keeper_started_.exchange(true)) return;
  if (!log.usable()) return log.ring.give_up_waiting();
  // A forked child inherits this, and then finds its own recorder or none.
  atexit([] {
    Recorder* own = PerProcess<Recorder>::existing();
    if (own && own->keeper_started_) guarded([&] { own->process_exits(); });
  });
  start_thread("gpuprobe-keeper", [this] {
    while (!exiting_) {
      std::unique_lock lock(alarm_mutex_);
      alarm_.wait(lock, kKeepersInterval, [&] { return is_woken_; });
      is_woken_ = false;
      lock.unlock();
      std::lock_guard keeping(keeper_mutex_);
      if (!exiting_) guarded([&] { keep(false); });
    }
  });
}

void Recorder::wake_keeper() {
  {
    std::lock_guard lock(alarm_mutex_);
    is_woken_ = true;
  }
  alarm_.notify();
}

void Recorder::keep(bool is_last) {
  show_open_span();
  keeper_.catch_up(is_last);
}

void Recorder::process_exits() {
  if (exiting_.exchange(true) || !log.usable()) return;
  if (const auto lock = lock_within(keeper_mutex_, kPatienceAtExit)) keep(true);
  log.ring.give_up_waiting();
}

// A step writes only when it ends. This is how one that hangs, or launches with no step, are seen.
void Recorder::show_open_span() {
  // Whoever has the lock may be waiting for the keeper.
  const std::unique_lock lock(step_mutex_, std::try_to_lock);
  if (!lock || !log.ring.has_room_for(open_.serial) || !gather_counts()) return;
  if (open_.is_step || now() - open_.start < kLongestSpanBetweenStepsNs) {
    return log.ring.write(open_, false);
  }
  close_span(next_boundary());
}

// Launches find their step by time, so no two boundaries may share one.
int64_t Recorder::next_boundary() { return last_boundary_ = std::max(now(), last_boundary_ + 1); }

// Returns whether the open span is worth keeping.
bool Recorder::gather_counts() {
  for (const int model : {0, 1}) {
    Contents launched;
    peek_words(launched_[model], launched);
    Contents& loose = (model ? open_.draft : open_.target).loose;
    sum_into(loose, difference(launched, std::exchange(launched_before_[model], launched)));
  }
  if (!open_.is_step) {
    return open_.target.loose.kernels || open_.target.graph_launches ||
           open_.target.captured_launches || open_.draft.loose.kernels;
  }
  const Header& header = log.header();
  find_paths(open_, peek(header.watch) == Watch::Attached && !peek(header.watched_until));
  return true;
}

void Recorder::set_drafting(bool drafting) {
  draft_depth_ = drafting;
  open_.drafted |= drafting;
  launching_.store(launched_ + drafting, std::memory_order_release);
}

void Recorder::close_span(int64_t time) {
  set_drafting(false);
  const bool is_kept = gather_counts();
  if (!open_.end) open_.end = time;
  if (is_kept) log.ring.write(open_, true);
  open_ = span_between_steps(open_.serial + is_kept, open_.number + open_.is_step, time);
  open_since_.store(time, std::memory_order_relaxed);
  owns_until_next_ = awaits_target_ = false;
}

void Recorder::begin_step(const Span& step) { open_step(step, nullptr); }

void Recorder::begin_range(const std::string& name) {
  Span step = span_between_steps(0, 0, 0);
  std::unique_lock lock(step_mutex_);
  if (!std::exchange(awaits_target_, false)) {
    lock.unlock();
    return open_step(step, &name);
  }
  set_drafting(false);
  owns_until_next_ = read_label(name, step);
  open_.kind = step.kind;
  open_.requests = step.requests;
  open_.tokens = step.tokens;
  open_.range_name = log.name_id(name, open_.serial);
}

void Recorder::begin_draft_range(const std::string& name, DraftRange draft) {
  std::unique_lock lock(step_mutex_);
  if (draft.leads && !awaits_target_) {
    lock.unlock();
    open_step(span_between_steps(0, 0, 0), &name);
    lock.lock();
    awaits_target_ = owns_until_next_ = true;
  }
  draft_range_ = draft;
  set_drafting(owns_until_next_);
}

void Recorder::end_range() {
  std::unique_lock lock(step_mutex_);
  if (const auto draft = std::exchange(draft_range_, {})) {
    if (!draft->is_label) set_drafting(false);
    return;
  }
  lock.unlock();
  end_step();
}

bool Recorder::follows_label() {
  std::lock_guard lock(step_mutex_);
  return owns_until_next_;
}

void Recorder::open_step(const Span& given, const std::string* range_name) {
  Span step = given;
  const bool is_label = range_name && read_label(*range_name, step);
  if (step_is_open_.load(std::memory_order_relaxed)) end_step();
  start_keeper();
  // Before the step's start is taken: closing a window waits for the GPU.
  const Cause traced = timing.step_begins(step.kind, steps_.load(std::memory_order_relaxed));
  forget_nccl_ranges();
  std::lock_guard lock(step_mutex_);
  end_kernel_sequence();
  close_span(next_boundary());
  open_.is_step = 1;
  open_.kind = step.kind;
  open_.requests = step.requests;
  open_.tokens = step.tokens;
  open_.request_waiting = step.request_waiting;
  open_.traced = traced;
  open_.window = traced == Cause::None ? 0 : timing.window();
  open_.range_name = range_name ? log.name_id(*range_name, open_.serial) : 0;
  owns_until_next_ = is_label;
  steps_.store(open_.number + 1, std::memory_order_relaxed);
  step_is_open_.store(true, std::memory_order_relaxed);
}

void Recorder::decide_step(Path path, int32_t padded_tokens, const char* reason, int32_t tokens) {
  std::lock_guard lock(step_mutex_);
  if (!step_is_open_) return;
  open_.declared_path = path;
  open_.padded_tokens = padded_tokens;
  open_.reason = reason ? log.reason_id(reason) : 0;
  if (tokens >= 0) open_.tokens = tokens;
}

void Recorder::set_context(int64_t tokens) {
  std::lock_guard lock(step_mutex_);
  if (step_is_open_) open_.context_tokens = tokens;
}

void Recorder::begin_draft() {
  std::lock_guard lock(step_mutex_);
  if (!step_is_open_ || draft_depth_++ > 0) return;
  open_.drafted = 1;
  launching_.store(launched_ + 1, std::memory_order_release);
}

void Recorder::end_draft() {
  std::lock_guard lock(step_mutex_);
  if (draft_depth_ == 0 || --draft_depth_ > 0) return;
  launching_.store(launched_, std::memory_order_release);
}

void Recorder::end_step() {
  std::lock_guard lock(step_mutex_);
  if (!step_is_open_) return;
  step_is_open_.store(false, std::memory_order_relaxed);
  open_.end = next_boundary();
  if (!owns_until_next_) return close_span(open_.end);
  gather_counts();
  log.ring.write(open_, false);
}

void Recorder::store_call(const Call& call, int64_t end, CallKind kind, const Contents& contents,
                          bool sized, uint32_t communicator) {
  if (!call.start) return;
  timing.store({open_.serial, call.start, end, call.correlation, 0, communicator, kind,
                draft_depth_ > 0, sized, 0, contents});
}

void Recorder::count_captured(const Call& call) {
  const int64_t end = call.start ? now() : 0;
  std::lock_guard lock(step_mutex_);
  counts().captured_launches += 1;
  store_call(call, end, CallKind::Captured);
}

Kernel Recorder::identify(Handle function, const char* name) {
  const KernelClass found = classifier.classify(function, name);
  if (!is_communicating()) return next_kernel(found);
  const auto [message, communicator] = message_of_kernel(found.collective, found.nccl);
  if (found.nccl) forget_nccl_ranges();
  Kernel kernel = next_kernel(found, message.collective, message.call);
  if (message) kernel.allreduce_bytes = message.bytes;
  kernel.communicator = communicator;
  return kernel;
}

void Recorder::count_kernel(Handle function, const char* name) noexcept {
  add_kernel(*launching_.load(std::memory_order_acquire), identify(function, name));
}

void Recorder::kernel_launched(const Call& call, Handle function, const char* name,
                               Handle capturing_graph, bool captured) {
  const Kernel kernel = identify(function, name);
  if (captured) {
    graphs.kernel_captured(capturing_graph, kernel);
    return count_captured(call);
  }
  const int64_t end = call.start ? now() : 0;
  const Contents contents = contents_of(kernel);
  std::lock_guard lock(step_mutex_);
  sum_into(counts().loose, contents);
  store_call(call, end, CallKind::Kernel, contents, true, kernel.communicator);
}

void Recorder::graph_launched(const Call& call, Handle executable, bool captured) {
  end_kernel_sequence();
  if (captured) return count_captured(call);
  const int64_t end = call.start ? now() : 0;
  const std::optional<Contents> contents = graphs.replayed(executable);
  std::lock_guard lock(step_mutex_);
  Counts& current = counts();
  current.graph_launches += 1;
  if (contents) {
    sum_into(current.replayed, *contents);
    current.largest_graph_kernels = std::max(current.largest_graph_kernels, contents->kernels);
  } else {
    current.unsized_graph_launches += 1;
  }
  store_call(call, end, CallKind::Graph, contents.value_or(Contents{}), contents.has_value());
}

void Recorder::memory_call_made(const Call& call) {
  if (!call.start) return;
  const int64_t end = now();
  std::lock_guard lock(step_mutex_);
  store_call(call, end, CallKind::Memory);
}

void Recorder::nccl_called(Collective kind, int64_t bytes, uint32_t communicator) {
  note_nccl_range(kind, bytes, communicator);
  if (kind != Collective::AllReduce) return;
  add_to(log.header().nccl_allreduce_calls, 1);
  add_to(log.header().nccl_allreduce_bytes, std::max<int64_t>(bytes, 0));
}

}  // namespace gpuprobe
