// The driver's entry point into this library, and our one thread.
#include <signal.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <thread>

#include "cupti_callbacks.h"
#include "cupti_tracer.h"
#include "recorder.h"

namespace gpuprobe {
namespace {

constexpr std::chrono::milliseconds kTickInterval{100};

std::atomic<pid_t> initialised_pid{0};
std::atomic<bool> exiting{false};

void start_ticking(Recorder& recorder) {
  // The thread inherits this mask, so the program's signals never land on it.
  struct BlockSignals {
    BlockSignals() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &previous);
    }
    ~BlockSignals() { pthread_sigmask(SIG_SETMASK, &previous, nullptr); }
    sigset_t previous;
  } blocked;
  std::thread([&recorder] {
    pthread_setname_np(pthread_self(), "gpuprobe");
    for (; !exiting; std::this_thread::sleep_for(kTickInterval)) guarded([&] { recorder.tick(); });
  }).detach();
}

void flush_at_exit() {
  if (initialised_pid != getpid()) return;
  exiting = true;
  guarded([] { PerProcess<Recorder>::get().timing.process_exits(); });
}

void attach() {
  Recorder& recorder = PerProcess<Recorder>::get();
  if (!recorder.log.usable()) return;
  CuptiTracer& tracer = PerProcess<CuptiTracer>::get();
  std::string refusal = tracer.cupti.load();
  if (refusal.empty()) {
    refusal = subscribe_to_driver(tracer.cupti, recorder.settings.timing != TimingMode::Off);
  }
  if (!refusal.empty()) {
    recorder.log.problem("CUPTI refused, so launches were not watched: " + refusal);
    publish(recorder.log.header().watch, Watch::Refused);
    return;
  }
  publish(recorder.log.header().watch, Watch::Attached);
  // Only now: without a driver, CUPTI 13.2 crashes in this call.
  tracer.cupti.get_version(&tracer.version);
  recorder.log.append_text(TextKind::Facts,
                           "{\"cupti_version\":" + std::to_string(tracer.version) + "}");
  recorder.attach_clock(&tracer);
  // The thread comes first, since it is what ends tracing at the budget.
  start_ticking(recorder);
  recorder.timing.attach(tracer);
  atexit(flush_at_exit);
}

}  // namespace
}  // namespace gpuprobe

// Called inside the first cuInit, and again in a child that was forked after one failed.
extern "C" __attribute__((visibility("default"))) int InitializeInjection() {
  using namespace gpuprobe;
  if (initialised_pid.exchange(getpid()) != getpid()) guarded(attach);
  return 1;
}
