// A stand-in for libnvidia-ml, for the real pynvml to load. It has two GPUs; the second supports
// little, and only the older name for throttle reasons. Both are busy: each with the pid in its
// file under STANDIN_NVML_PIDS, or else with another job.
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

namespace {

constexpr int kNotSupported = 3, kInsufficientSize = 7, kDriverNotLoaded = 9;
constexpr unsigned kAnotherJob = 1u << 30;
using Gpu = uintptr_t;

template <class T>
int give(T* place, T value, bool supported = true) {
  if (supported) *place = value;
  return supported ? 0 : kNotSupported;
}

int write_text(char* place, unsigned room, const char* text) {
  snprintf(place, room, "%s", text);
  return 0;
}

}  // namespace

extern "C" {

int nvmlInitWithFlags(unsigned) { return getenv("STANDIN_NO_DRIVER") ? kDriverNotLoaded : 0; }
int nvmlSystemGetDriverVersion(char* text, unsigned room) { return write_text(text, room, "0.0"); }
int nvmlDeviceGetCount_v2(unsigned* count) { return give(count, 2u); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu* gpu) { return give(gpu, Gpu(index + 1)); }
int nvmlDeviceGetName(Gpu, char* text, unsigned room) {
  return write_text(text, room, "Synthetic");
}
int nvmlDeviceGetMaxPcieLinkWidth(Gpu, unsigned* width) { return give(width, 16u); }
int nvmlDeviceGetCurrPcieLinkWidth(Gpu gpu, unsigned* width) { return give(width, 32u >> gpu); }
int nvmlDeviceGetCurrPcieLinkGeneration(Gpu, unsigned* generation) { return give(generation, 4u); }
int nvmlDeviceGetPowerUsage(Gpu gpu, unsigned* power) { return give(power, 250'000u, gpu == 1); }

int nvmlDeviceGetClockInfo(Gpu, int clock, unsigned* mhz) {
  while (getenv("STANDIN_NVML_HANGS")) pause();
  return give(mhz, 1000u * clock);
}

int nvmlDeviceGetPcieThroughput(Gpu gpu, int received, unsigned* kb) {
  return give(kb, received ? 20u : 10u, gpu == 1);
}

int nvmlDeviceGetCurrentClocksEventReasons(Gpu gpu, uint64_t* bits) {
  return give(bits, uint64_t(0x44), gpu == 1);
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Gpu, uint64_t* bits) {
  return give(bits, uint64_t(0));
}

int nvmlDeviceGetMaxClockInfo(Gpu, int, unsigned* mhz) { return give(mhz, 2000u); }
int nvmlDeviceGetUtilizationRates(Gpu, unsigned* of_gpu) { return give(of_gpu, 90u); }

int nvmlDeviceGetPowerManagementDefaultLimit(Gpu gpu, unsigned* limit) {
  return give(limit, 300'000u, gpu == 1);
}

int nvmlDeviceGetNvLinkState(Gpu gpu, unsigned link, unsigned* active) {
  return give(active, unsigned(link < 2), gpu == 1 && link < 4);
}

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu gpu, unsigned* count, unsigned* first_pid) {
  *count = 1;
  if (!first_pid) return kInsufficientSize;
  const char* folder = getenv("STANDIN_NVML_PIDS");
  std::ifstream file(std::string(folder ? folder : "") + "/" + std::to_string(gpu - 1));
  if (!folder || !(file >> *first_pid)) *first_pid = kAnotherJob;
  return 0;
}

int nvmlDeviceGetMemoryInfo(Gpu, uint64_t* total_free_used) {
  total_free_used[0] = 100, total_free_used[1] = 70, total_free_used[2] = 30;
  return 0;
}
}
