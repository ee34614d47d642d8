#pragma once

#include <atomic>
#include <cerrno>
#include <mutex>
#include <string>

#include "graphs.h"
#include "kernels.h"
#include "log.h"
#include "per_process.h"
#include "settings.h"
#include "timing.h"
#include "timing_request.h"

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

  void follow_clock(ClockSource& source);
  int64_t now() { return clock.now(); }
  void stop_watching();

  // Closes any open step.
  void begin_step(StepRecord step);
  void decide_step(DeclaredPath path, int32_t padded_tokens, const char* reason, int32_t tokens);
  // Between these, the open step's launches are a draft model's. They may nest and repeat.
  void begin_draft();
  void end_draft();
  void end_step();
  // Between steps, and in a program that has none, counts are kept for each second.
  void tick();

  // For a launch outside windows and captures. It takes no lock and makes no system call.
  void count_kernel(Handle function, const char* name) noexcept;
  void kernel_launched(const Call& call, Handle function, const char* name, Handle capturing_graph,
                       bool captured);
  void graph_launched(const Call& call, Handle executable, bool captured);
  void memory_call_made(const Call& call);
  void nccl_allreduce_called(int64_t bytes, uint32_t communicator);

  const Settings settings;
  Clock clock;
  Log log;
  Graphs graphs;
  Timing timing;
  KernelClassifier classifier;

 private:
  void answer_timing_requests();
  int64_t next_boundary();
  template <class Record>
  CountsRecord* new_counts(int64_t time);
  void start_counts(int64_t time);
  CountsRecord& counts() { return *counts_.load(std::memory_order_acquire); }
  Kernel identify(Handle function, const char* name);
  bool store_call(const Call& call, CallKind kind, const Kernel& kernel = {}, uint32_t graph = 0);
  void count_captured(const Call& call);

  TimingRequests timing_requests_{settings.timing_request};
  CountsRecord unstored_counts_{};
  std::atomic<CountsRecord*> counts_{&unstored_counts_};
  std::atomic<bool> drafting_{false};

  std::mutex step_mutex_;
  StepRecord* open_step_ = nullptr;
  CountsRecord* target_counts_ = nullptr;
  CountsRecord* draft_counts_ = nullptr;
  int draft_depth_ = 0;
  int64_t steps_ = 0;
  int64_t last_boundary_ = 0;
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
