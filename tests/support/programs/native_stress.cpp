// Works the library from many threads at once through the stand-in, with no Python in the process,
// so that sanitizers can watch all of it. Argument: how the run ends.
#include <cuda.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <string>
#include <thread>
#include <vector>

#include "recorder_interface.h"

extern "C" {
void standin_launch_kernel(int api, const char* name, uintptr_t stream, const int64_t*, bool fails);
void standin_copy_or_set(bool set, uintptr_t stream, const int64_t* times);
void standin_launch_graph(uintptr_t executable, const int64_t* times);
void standin_begin_capture(uintptr_t stream);
uintptr_t standin_end_capture(uintptr_t stream, bool fails);
uintptr_t standin_instantiate(uintptr_t graph);
void standin_destroy_executable(uintptr_t executable);
void standin_nccl_range(const char* call, uint64_t bytes, bool old_payload, uint64_t communicator);
void standin_push_range(const char* name);
void standin_pop_range();
void standin_set_correlation(uint32_t last);
void standin_wait_for_gpu();
void standin_fatal_error();
}

namespace {

constexpr int kThreads = 16, kSteps = 40, kLaunches = 10;

// A call, then the start, end and stream of up to one operation.
std::vector<int64_t> times() {
  const int64_t now = std::chrono::system_clock::now().time_since_epoch().count();
  return {now, now, now, now + 1, 7};
}

void launch(const std::string& name, uintptr_t stream = 7) {
  standin_launch_kernel(name.size() % 5, name.c_str(), stream, times().data(), false);
}

void work(int thread, uintptr_t graph) {
  for (int i = 0; i < kLaunches; ++i) {
    standin_push_range("a range");
    launch("kernel " + std::string(thread * 9 + i, 'x'));
    standin_pop_range();
  }
  standin_nccl_range("AllReduce", 100, thread % 2, 1);
  launch("ncclDevKernel_AllReduce_Sum_bf16_RING_LL");
  standin_copy_or_set(thread % 2, 7, times().data());
  standin_launch_graph(graph, times().data());
}

uintptr_t capture() {
  standin_begin_capture(8);
  gpuprobe_mark_begin(3, 6);
  gpuprobe_collective_begin({2, 0, 4096, 0});
  launch("captured", 8);
  gpuprobe_collective_end();
  gpuprobe_mark_end();
  return standin_instantiate(standin_end_capture(8, false));
}

void one_step(uintptr_t graph) {
  gpuprobe_step_begin({1, 1, 1, 1});
  std::vector<std::thread> threads;
  for (int thread = 0; thread < kThreads; ++thread) threads.emplace_back(work, thread, graph);
  gpuprobe_step_context(100);
  gpuprobe_step_decide({1, 1, -1, "a reason"});
  gpuprobe_draft_begin();
  standin_destroy_executable(capture());
  gpuprobe_draft_end();
  for (std::thread& thread : threads) thread.join();
  standin_wait_for_gpu();
  gpuprobe_step_end();
}

bool forked_child_marks_a_step() {
  if (const pid_t child = fork()) {
    int status = -1;
    return waitpid(child, &status, 0) == child && status == 0;
  }
  gpuprobe_step_begin({5, 0, 0, 0});
  gpuprobe_step_end();
  _exit(0);
}

}  // namespace

int main(int, char** arguments) {
  const std::string ending = arguments[1];
  // Before our thread exists: a sanitizer's own locks do not survive a fork among threads.
  gpuprobe_facts("{\"synthetic\":true,\"group\":0}");
  if (!forked_child_marks_a_step()) return 1;
  cuInit(0);
  // NVTX's own header reads its table with no lock, so it must be filled before the threads start.
  standin_push_range("start-up");
  standin_pop_range();
  standin_set_correlation(-1000);
  const uintptr_t graph = capture();
  for (int step = 0; step < kSteps; ++step) {
    one_step(graph);
    usleep(5000);  // Lets the periodic flush fall among the steps.
  }
  // The end comes while threads are launching.
  std::thread busy([&] {
    for (int i = 0; i < 50; ++i) work(0, graph);
  });
  if (ending == "steps-aside") gpuprobe_step_aside("another profiler");
  if (ending == "cupti-dies") standin_fatal_error();
  busy.join();
  return 0;
}
