// A stand-in for libnvidia-ml, for the real pynvml to load.
//
// By default it has two GPUs; the second supports little, and only the older name for throttle
// reasons. Both are busy: each with the pid in its file under STANDIN_NVML_PIDS, or else with
// another job.
//
// STANDIN_NVML_HOST names a file that describes another host, in lines of "CALL ARGUMENTS=ANSWER".
// A call with no line is not supported. "hang", "crash", "lost" and "denied" are faults.
#include <signal.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <string>

namespace {

constexpr int kNotSupported = 3, kNoPermission = 4, kInsufficientSize = 7, kDriverNotLoaded = 9;
constexpr int kGpuIsLost = 15, kMemoryClock = 2;
constexpr unsigned kAnotherJob = 1u << 30;
using Gpu = uintptr_t;  // its index, plus 1

constexpr const char* kDefaultHost[][2] = {
    {"Init", "0"},
    {"DriverVersion", "0.0"},
    {"Count", "2"},
    {"Handle 0", "1"},
    {"Handle 1", "2"},
    {"Name 1", "Synthetic"},
    {"Name 2", "Synthetic"},
    {"MaxPcieLinkWidth 1", "16"},
    {"MaxPcieLinkWidth 2", "16"},
    {"CurrPcieLinkWidth 1", "16"},
    {"CurrPcieLinkWidth 2", "8"},
    {"CurrPcieLinkGeneration 1", "4"},
    {"CurrPcieLinkGeneration 2", "4"},
    {"UtilizationRates 1", "90"},
    {"UtilizationRates 2", "90"},
    {"NvLinkState 1 0", "1"},
    {"NvLinkState 1 1", "1"},
    {"NvLinkState 1 2", "0"},
    {"NvLinkState 1 3", "0"},
};

std::map<std::string, std::string> read_host() {
  std::map<std::string, std::string> answers;
  if (const char* path = getenv("STANDIN_NVML_HOST")) {
    std::ifstream file(path);
    for (std::string call; getline(file, call, '=');) getline(file, answers[call]);
  } else {
    for (const auto& [call, answer] : kDefaultHost) answers[call] = answer;
  }
  return answers;
}

template <class... Arguments>
int look_up(std::string& answer, std::string call, Arguments... arguments) {
  static const auto answers = read_host();
  ((call += " " + std::to_string(arguments)), ...);
  const auto found = answers.find(call);
  if (found == answers.end()) return kNotSupported;
  answer = found->second;
  while (answer == "hang") pause();
  if (answer == "crash") raise(SIGKILL);
  if (answer == "denied") return kNoPermission;
  return answer == "lost" ? kGpuIsLost : 0;
}

template <class T, class... Arguments>
int number(T* place, const char* call, Arguments... arguments) {
  std::string answer;
  const int result = look_up(answer, call, arguments...);
  if (!result) *place = T(std::stoul(answer));
  return result;
}

template <class... Arguments>
int text(char* place, unsigned room, const char* call, Arguments... arguments) {
  std::string answer;
  const int result = look_up(answer, call, arguments...);
  if (!result) snprintf(place, room, "%s", answer.c_str());
  return result;
}

struct PciInfo {
  char legacy_bus_id[16];
  unsigned domain, bus, device, device_id, subsystem_id;
  char bus_id[32];
};

template <class... Arguments>
int pci_info(PciInfo* info, const char* call, Arguments... arguments) {
  const int result = text(info->bus_id, sizeof info->bus_id, call, arguments...);
  if (!result) sscanf(info->bus_id, "%x:%x:%x", &info->domain, &info->bus, &info->device);
  return result;
}

template <class T>
int give(T* place, T value, bool supported = true) {
  if (supported) *place = value;
  return supported ? 0 : kNotSupported;
}

}  // namespace

#define NUMBER_OF_A_GPU(Call) \
  int nvmlDeviceGet##Call(Gpu gpu, unsigned* place) { return number(place, #Call, gpu); }

extern "C" {

int nvmlInitWithFlags(unsigned) {
  int result = 0;
  number(&result, "Init");
  return getenv("STANDIN_NO_DRIVER") ? kDriverNotLoaded : result;
}

int nvmlSystemGetDriverVersion(char* place, unsigned room) {
  return text(place, room, "DriverVersion");
}

int nvmlSystemGetCudaDriverVersion(int* version) { return number(version, "CudaDriverVersion"); }
int nvmlDeviceGetCount_v2(unsigned* count) { return number(count, "Count"); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu* gpu) { return number(gpu, "Handle", index); }
int nvmlDeviceGetName(Gpu gpu, char* name, unsigned room) { return text(name, room, "Name", gpu); }
int nvmlDeviceGetUUID(Gpu gpu, char* uuid, unsigned room) { return text(uuid, room, "UUID", gpu); }
int nvmlDeviceGetPciInfo_v3(Gpu gpu, PciInfo* info) { return pci_info(info, "PciInfo", gpu); }

NUMBER_OF_A_GPU(CurrPcieLinkGeneration)
NUMBER_OF_A_GPU(CurrPcieLinkWidth)
NUMBER_OF_A_GPU(MaxPcieLinkGeneration)
NUMBER_OF_A_GPU(GpuMaxPcieLinkGeneration)
NUMBER_OF_A_GPU(MaxPcieLinkWidth)
NUMBER_OF_A_GPU(UtilizationRates)
NUMBER_OF_A_GPU(PerformanceState)
NUMBER_OF_A_GPU(VirtualizationMode)
NUMBER_OF_A_GPU(MaxMigDeviceCount)
NUMBER_OF_A_GPU(MemoryBusWidth)

int nvmlDeviceGetMigMode(Gpu gpu, unsigned* mode, unsigned*) {
  return number(mode, "MigMode", gpu);
}

int nvmlDeviceGetMigDeviceHandleByIndex(Gpu gpu, unsigned index, Gpu* instance) {
  return number(instance, "MigDeviceHandle", gpu, index);
}

int nvmlDeviceGetTopologyCommonAncestor(Gpu first, Gpu second, unsigned* level) {
  return number(level, "TopologyCommonAncestor", first, second);
}

int nvmlDeviceGetP2PStatus(Gpu first, Gpu second, unsigned capability, unsigned* status) {
  return number(status, "P2PStatus", first, second, capability);
}

int nvmlDeviceGetNvLinkState(Gpu gpu, unsigned link, unsigned* active) {
  return number(active, "NvLinkState", gpu, link);
}

int nvmlDeviceGetNvLinkRemoteDeviceType(Gpu gpu, unsigned link, unsigned* type) {
  return number(type, "NvLinkRemoteDeviceType", gpu, link);
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Gpu gpu, unsigned link, PciInfo* info) {
  return pci_info(info, "NvLinkRemotePciInfo", gpu, link);
}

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

int nvmlDeviceGetMaxClockInfo(Gpu gpu, int clock, unsigned* mhz) {
  return clock == kMemoryClock ? number(mhz, "MaxMemoryClock", gpu) : give(mhz, 2000u);
}

int nvmlDeviceGetPowerManagementDefaultLimit(Gpu gpu, unsigned* limit) {
  return give(limit, 300'000u, gpu == 1);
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
