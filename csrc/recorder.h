#pragma once

#include <atomic>
#include <cerrno>
#include <mutex>
#include <string>

#include "background.h"
#include "graphs.h"
#include "keeper.h"
#include "kernels.h"
#include "log.h"
#include "marks.h"
#include "messages.h"
#include "per_process.h"
#include "settings.h"
#include "step_label.h"
#include "timing.h"

namespace gpuprobe {

std::string stepped_aside_for(const std::string& profiler);

// A driver call that succeeded. `start` is 0 if it began outside a timing window.
struct Call {
  int64_t start;
  uint32_t correlation;
};

// One process's steps and launches. It knows nothing of CUDA.
class Recorder {
 public:
  Recorder();

  int64_t now() { return clock.now(); }
  void set_watch(Watch watch);
  void stop_watching();
  // A process that only gives facts, as an engine's front end does, needs no thread of ours.
  void start_keeper();

  // Closes any open step. Of `step`, only what the caller can know is read.
  void begin_step(const Span& step);
  // NVTX ranges, one at a time. A draft's range joins the step of the target's label.
  void begin_range(const std::string& name);
  void begin_draft_range(const std::string& name, DraftRange draft);
  void end_range();
  bool follows_label();
  void decide_step(Path path, int32_t padded_tokens, const char* reason, int32_t tokens);
  void set_context(int64_t tokens);
  // Between these, the open step's launches are a draft model's. They may nest and repeat.
  void begin_draft();
  void end_draft();
  void end_step();

  // For a launch outside windows and captures. It takes no lock and makes no system call.
  void count_kernel(Handle function, const char* name) noexcept;
  void kernel_launched(const Call& call, Handle function, const char* name, Handle capturing_graph,
                       bool captured);
  void graph_launched(const Call& call, Handle executable, bool captured);
  void memory_call_made(const Call& call);
  void nccl_called(Collective kind, int64_t bytes, uint32_t communicator);

  const Settings settings = Settings::from_environment();
  Folder folder{settings.folder, settings.size_cap};
  Clock clock{inherited_clock_lead(folder)};
  Log log{folder, clock, settings.timing, [this] { wake_keeper(); }};
  Graphs graphs{log};
  LaunchMarks launch_marks;
  NodeMarks node_marks{log};
  TimedWork timed_work{[this] { wake_keeper(); }};
  Timing timing{log, clock, timed_work, settings.timing, settings.record_budget};
  KernelClassifier classifier;

 private:
  void wake_keeper();
  void keep(bool is_last);
  void process_exits();
  void show_open_span();
  void open_step(const Span& step, const std::string* range_name);

  // These need `step_mutex_`.
  int64_t next_boundary();
  void set_drafting(bool drafting);
  bool gather_counts();
  void close_span(int64_t time);
  void store_call(const Call& call, int64_t end, CallKind kind, const Contents& contents = {},
                  bool sized = false, uint32_t communicator = 0);
  Counts& counts() { return draft_depth_ ? open_.draft : open_.target; }

  Kernel identify(Handle function, const char* name);
  void count_captured(const Call& call);

  // Kernel launches since the process began, the target's and the draft's. They are never reset,
  // so a launch on another thread cannot fall between two spans.
  Contents launched_[2] = {};
  std::atomic<Contents*> launching_{launched_};

  std::mutex step_mutex_;
  Span open_{};
  Contents launched_before_[2] = {};
  std::atomic<int64_t> open_since_{1};
  std::atomic<bool> step_is_open_{false};
  // An engine's label closes before its sampler runs, so it owns all until the next one.
  bool owns_until_next_ = false;
  // The open step began with a draft's range, and takes its name and batch from the next label.
  bool awaits_target_ = false;
  std::optional<DraftRange> draft_range_;  // that is open
  int draft_depth_ = 0;
  std::atomic<int64_t> steps_{0};
  int64_t last_boundary_ = 0;

  Keeper keeper_{folder, clock, log, graphs, timed_work, timing};
  std::mutex keeper_mutex_, alarm_mutex_;
  Condition alarm_;
  bool is_woken_ = false;
  std::atomic<bool> keeper_started_{false}, exiting_{false};
};

// Every entry point runs inside this: an exception that left a callback would abort the worker.
template <class Body>
void guarded(Body body) noexcept {
  const int callers_errno = errno;
  try {
    body();
  } catch (...) {
    if (Recorder* recorder = PerProcess<Recorder>::existing()) recorder->log.lose(Loss::Internal);
  }
  errno = callers_errno;
}

}  // namespace gpuprobe
