// The driver's entry point into this library.
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <mutex>
#include <string>
#include <thread>

#include "cupti_callbacks.h"
#include "cupti_tracer.h"
#include "nvtx_emitter.h"
#include "recorder.h"

namespace gpuprobe {
namespace {

constexpr std::chrono::milliseconds kTickInterval{100};

std::atomic<pid_t> initialised_pid{0};
std::atomic<bool> exiting{false};

// CUPTI serves one profiler. A user who starts another one wants that one.
struct Claims {
  std::mutex mutex;
  std::string other_profiler = under_nsys() ? "Nsight Systems" : "";
};

// Not the keeper's thread, since CUPTI may never return.
void start_ticking(Recorder& recorder) {
  start_thread("gpuprobe", [&recorder] {
    for (; !exiting; std::this_thread::sleep_for(kTickInterval)) {
      guarded([&] { recorder.timing.tick(); });
    }
  });
}

void flush_at_exit() {
  if (initialised_pid != getpid()) return;
  exiting = true;
  guarded([] { PerProcess<Recorder>::get().timing.process_exits(); });
}

void attach() {
  Recorder& recorder = PerProcess<Recorder>::get();
  if (!recorder.log.usable()) return;
  Claims& claims = PerProcess<Claims>::get();
  std::lock_guard lock(claims.mutex);
  if (!claims.other_profiler.empty()) {
    recorder.log.problem(stepped_aside_for(claims.other_profiler));
    recorder.set_watch(Watch::Refused);
    return;
  }
  CuptiTracer& tracer = PerProcess<CuptiTracer>::get();
  std::string refusal = tracer.cupti.load();
  if (refusal.empty()) {
    refusal = subscribe_to_driver(tracer, recorder.settings.timing != TimingMode::Off);
  }
  if (!refusal.empty()) {
    recorder.log.problem("CUPTI refused, so launches were not watched: " + refusal);
    recorder.set_watch(Watch::Refused);
    return;
  }
  recorder.set_watch(Watch::Attached);
  // Only now: without a driver, CUPTI 13.2 crashes in this call.
  tracer.cupti.get_version(&tracer.version);
  recorder.log.add_facts("{\"cupti_version\":" + std::to_string(tracer.version) + "}");
  // It is the wall clock too, so times from before it attached stay comparable.
  recorder.clock.follow(&tracer);
  recorder.start_keeper();
  // The thread comes first, since it is what ends tracing at the budget.
  start_ticking(recorder);
  recorder.timing.attach(tracer);
  atexit(flush_at_exit);
}

void step_aside(const char* profiler) {
  Claims& claims = PerProcess<Claims>::get();
  std::lock_guard lock(claims.mutex);
  if (!claims.other_profiler.empty()) return;
  claims.other_profiler = profiler;
  CuptiTracer* tracer = PerProcess<CuptiTracer>::existing();
  const CUpti_SubscriberHandle subscriber = tracer ? tracer->subscriber.exchange(nullptr) : nullptr;
  if (!subscriber) return;
  Recorder* recorder = PerProcess<Recorder>::existing();
  recorder->timing.release_tracer();
  // The torch profiler gives CUPTI another clock.
  recorder->clock.follow(nullptr);
  recorder->stop_watching();
  tracer->cupti.unsubscribe(subscriber);
  recorder->log.problem("gpuprobe stepped aside when " + claims.other_profiler +
                        " started, so later launches were not watched. That profiler's trace has "
                        "them.");
}

}  // namespace
}  // namespace gpuprobe

// Called inside the first cuInit, and again in a child that was forked after one failed.
extern "C" __attribute__((visibility("default"))) int InitializeInjection() {
  using namespace gpuprobe;
  if (initialised_pid.exchange(getpid()) != getpid()) guarded(attach);
  return 1;
}

// Hands CUPTI over for good, to the profiler that is about to start in this process.
extern "C" __attribute__((visibility("default"))) void gpuprobe_step_aside(const char* profiler) {
  gpuprobe::guarded([&] { gpuprobe::step_aside(profiler); });
}
