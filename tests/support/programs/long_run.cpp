// One rank of a synthetic server on the stand-in's clock, as fast as it will go. The load drifts,
// a few steps take new requests, and every time has jitter down to the nanosecond.
// Arguments: RANK RANKS STEPS START_NS [EAGER_FROM [SLOW_FROM]]
#include <cuda.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "recorder_interface.h"

extern "C" {
void standin_launch_kernel(int api, const char* name, uintptr_t stream, const int64_t*, bool fails);
void standin_launch_graph(uintptr_t executable, const int64_t* times);
void standin_begin_capture(uintptr_t stream);
uintptr_t standin_end_capture(uintptr_t stream, bool fails);
uintptr_t standin_instantiate(uintptr_t graph);
void standin_nccl_range(const char* call, uint64_t bytes, bool old_payload, uint64_t communicator);
void standin_set_time(int64_t time);
bool standin_is_tracing();
void standin_wait_for_gpu();
}

namespace {

constexpr int kDecode = 1, kMixed = 3, kFull = 1, kEager = 3;
constexpr int kNodes = 800, kNodesToAnAllreduce = 10, kLargestBatch = 256, kPadding = 8;
constexpr char kAllreduce[] = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL";

void launch(const char* name, int64_t time, int64_t runs_at, int64_t ns) {
  const int64_t times[] = {time, time + 3000, runs_at, runs_at + ns};
  standin_launch_kernel(0, name, 7, times, false);
}

uintptr_t capture(int64_t time) {
  standin_begin_capture(7);
  for (int node = 1; node <= kNodes; ++node) {
    if (node % kNodesToAnAllreduce) {
      launch(("gemm_" + std::to_string(node % 23)).c_str(), time, 0, 0);
    } else {
      standin_nccl_range("AllReduce", 8192, false, 1);
      launch(kAllreduce, time, 0, 0);
    }
  }
  return standin_instantiate(standin_end_capture(7, false));
}

}  // namespace

int main(int count, char** arguments) {
  const auto given = [&](int place) { return place < count ? atoll(arguments[place]) : INT64_MAX; };
  const int64_t rank = given(1), steps = given(3), eager_from = given(5), slow_from = given(6);
  int64_t now = given(4);
  standin_set_time(now);
  cuInit(0);
  gpuprobe_facts(("{\"synthetic\":true,\"group\":0,\"rank\":" + std::to_string(rank) +
                  ",\"world_size\":" + arguments[2] + "}")
                     .c_str());
  const uintptr_t graph = capture(now);

  std::mt19937_64 shared(1), own(rank + 2), in_windows(rank + 100);
  std::normal_distribution<double> noise;
  std::vector<int64_t> times(2 + 3 * kNodes, 7);
  int batch = 1;
  for (int64_t step = 0; step < steps; ++step) {
    const double wanted = 60 + 50 * std::sin(step / 3e3) + 70 * std::pow(std::sin(step / 4e5), 2);
    const bool admits = step > 30 && shared() % 1000 < (batch < wanted ? 60 : 20);
    batch = std::clamp(batch + admits - (step > 30 && shared() % 1000 < 40), 1, kLargestBatch);
    const int tokens = batch + (admits ? int(shared() % 2000) + 1 : 0);
    const bool eager = admits || step >= eager_from;
    const double work = (12e6 + 4e4 * tokens) * (step >= slow_from ? 1.5 : 1);
    const int64_t period = int64_t(work * std::exp(0.03 * noise(shared)));
    const int64_t start = now + 20'000 + int64_t(own() % 40'000);

    standin_set_time(start);
    gpuprobe_step_begin({admits ? kMixed : kDecode, batch, tokens, 1});
    if (eager) {
      gpuprobe_step_decide({kEager, tokens, -1, "above-capture-size"});
      for (int kernel = 0; kernel < 10; ++kernel) {
        launch("gemm_0", start + 5000 * (kernel + 1), now + period / 12 * (kernel + 1),
               period / 13);
      }
    } else {
      gpuprobe_step_decide(
          {kFull, (tokens + kPadding - 1) / kPadding * kPadding, -1, "graph-matches"});
      times[0] = start + 10'000, times[1] = start + 90'000;
      const int64_t each = period * 9 / 10 / kNodes;
      for (int node = 0; node < (standin_is_tracing() ? kNodes : 0); ++node) {
        times[2 + 3 * node] = now + 200'000 + node * each + int64_t(in_windows() % 2000);
        times[3 + 3 * node] = now + 200'000 + (node + 1) * each - int64_t(in_windows() % 500);
      }
      standin_launch_graph(graph, times.data());
    }
    for (int kernel = 0; kernel < 2 + (own() % 16 == 0); ++kernel) {
      launch("sampler", start + 100'000 + 5000 * kernel, now + period - 40'000 + 9000 * kernel,
             8000);
    }
    standin_set_time(start + period / 3 + int64_t(own() % 300'000));
    gpuprobe_step_end();
    now += period;
  }
  standin_wait_for_gpu();
}
