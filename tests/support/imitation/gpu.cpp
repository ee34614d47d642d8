// The calls of the driver and of NVRTC that the self-test makes, and a GPU that runs its kernels
// on a made-up clock. The driver's are defined against cuda.h, which checks the ctypes callers.
// IMITATION_FAULT makes one of gpuprobe's beliefs false.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "../../standin/standin.h"

extern "C" {
void standin_set_time(int64_t);
void standin_launch_kernel(int api, const char*, uintptr_t stream, const int64_t*, bool fails);
void standin_copy_or_set(bool set, uintptr_t stream, const int64_t*);
void standin_begin_capture(uintptr_t stream);
void standin_join_capture(uintptr_t side, uintptr_t origin);
uintptr_t standin_end_capture(uintptr_t stream, bool fails);
uintptr_t standin_instantiate(uintptr_t graph);
void standin_launch_graph(uintptr_t executable, const int64_t*);
}

namespace {

struct Kernel {
  const char* name;
  uintptr_t stream;
  unsigned* runs;
  int64_t duration;
};
struct Span {
  int64_t start, end;
};

std::string variable(const char* name) { return getenv(name) ? getenv(name) : ""; }
const std::string fault = variable("IMITATION_FAULT");
const std::string timing = variable("GPUPROBE_TIMING");
const int64_t recorder_cost = timing.empty() ? 0 : timing == "full" ? 1000 : 100;

int64_t now = 1'000'000;
std::map<uintptr_t, int64_t> free_at;
std::map<uintptr_t, bool> capturing;
std::vector<Kernel> captured;
std::map<uintptr_t, std::vector<Kernel>> graphs;
std::string source;
FILE* profile;
int calls, replays;

Span make_call(const char* name) {
  const Span call{now + 500, now + 2500 + recorder_cost};
  standin_set_time(now = call.end);
  calls += 1;
  if (profile && name) fprintf(profile, "call %s %d %ld %ld\n", name, calls, call.start, call.end);
  return call;
}

// Returns the times that CUPTI will report.
Span execute(const Kernel& kernel) {
  const int64_t start = std::max(free_at[kernel.stream], now) + 300;
  const int64_t end = free_at[kernel.stream] = start + kernel.duration;
  if (kernel.runs) *kernel.runs += fault == "kernels-run-twice" ? 2 : 1;
  if (profile && kernel.runs) {
    fprintf(profile, "kernel %s %d %ld %ld\n", kernel.name, calls, start, end);
  }
  if (fault == "skewed-clock") return {start - 200'000, end - 200'000};
  return {start, fault == "short-kernels" ? end - kernel.duration / 10 : end};
}

CUresult launch(int api, const char* call_name, const Kernel& kernel, bool unseen = false) {
  const Span call = make_call(call_name);
  const bool runs = !capturing[kernel.stream];
  const Span ran = runs ? execute(kernel) : call;
  if (!runs) captured.push_back(kernel);
  const int64_t times[] = {call.start, call.end, ran.start, ran.end};
  if (unseen && runs) {
    standin::run_on_gpu({CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, kernel.name, ~0u,
                         uint32_t(kernel.stream), ran.start, ran.end});
  } else {
    const char* name = fault == "no-names" ? nullptr : kernel.name;
    standin_launch_kernel(api, name, kernel.stream, times, false);
  }
  return CUDA_SUCCESS;
}

CUresult launch_own(int api, CUfunction function, unsigned threads, CUstream stream, void** args) {
  const char* name = reinterpret_cast<const char*>(function);
  if (threads != 1 || !stream) return CUDA_ERROR_INVALID_VALUE;
  const int64_t spin = strstr(name, "spin") ? *static_cast<int64_t*>(args[1]) : 0;
  const Kernel kernel{name, uintptr_t(stream), *static_cast<unsigned**>(args[0]), spin + 1200};
  // The torch profiler has no row for the rarer calls.
  return launch(api, api < 2 ? "cuLaunchKernel" : nullptr, kernel,
                api == 4 && fault == "cooperative-unseen");
}

void copy_or_set(bool set, uintptr_t stream) {
  const Span call = make_call(nullptr), ran = execute({nullptr, stream, nullptr, 2000});
  const int64_t times[] = {call.start, call.end, ran.start, ran.end};
  if (fault != "copies-unseen") standin_copy_or_set(set, stream, times);
}

}  // namespace

#define SIZES unsigned a, unsigned b, unsigned c, unsigned d, unsigned e, unsigned f, unsigned bytes
#define THREADS (a * b * c * d * e * f + bytes)

extern "C" {

CUresult cuDeviceGet(CUdevice* device, int) {
  return *device = 0, fault == "no-gpu" ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}
CUresult cuGetErrorName(CUresult, const char** name) { return *name = "IMITATED", CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = 13020, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  return snprintf(name, size, "Imitation"), CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *value = 8, CUDA_SUCCESS;
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return *value = 9, CUDA_SUCCESS;
  return CUDA_ERROR_INVALID_VALUE;
}
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return *module = reinterpret_cast<CUmodule>(strdup(static_cast<const char*>(image))),
         CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const std::string declaration = std::string("extern \"C\" __global__ void ") + name + "(";
  if (!strstr(reinterpret_cast<char*>(module), declaration.c_str())) return CUDA_ERROR_NOT_FOUND;
  return *function = reinterpret_cast<CUfunction>(strdup(name)), CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction function, SIZES, CUstream stream, void** args, void** extra) {
  return launch_own(0, function, THREADS + !!extra, stream, args);
}
CUresult cuLaunchKernel_ptsz(CUfunction function, SIZES, CUstream stream, void** args, void**) {
  return launch_own(2, function, THREADS, stream, args);
}
CUresult cuLaunchCooperativeKernel(CUfunction function, SIZES, CUstream stream, void** args) {
  return launch_own(4, function, THREADS, stream, args);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** args, void** extra) {
  const unsigned threads =
      c->gridDimX * c->gridDimY * c->gridDimZ * c->blockDimX * c->blockDimY * c->blockDimZ;
  return launch_own(1, function, threads + c->sharedMemBytes + c->numAttrs + !!extra, c->hStream,
                    args);
}
CUresult cuLaunchKernelEx_ptsz(const CUlaunchConfig* c, CUfunction function, void** args, void**) {
  return launch_own(3, function, c->gridDimX, c->hStream, args);
}
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream stream) {
  static_cast<char*>(reinterpret_cast<void*>(address))[size - 1] = value;
  return copy_or_set(true, uintptr_t(stream)), CUDA_SUCCESS;
}

// This NVRTC's "machine code" is the source.
int nvrtcGetNumSupportedArchs(int* count) { return *count = 1, 0; }
int nvrtcGetSupportedArchs(int* architectures) { return *architectures = 89, 0; }
int nvrtcCreateProgram(void**, const char* text) { return source = text, 0; }
int nvrtcCompileProgram() { return 0; }
int nvrtcGetCUBINSize(void*, size_t* size) { return *size = source.size() + 1, 0; }
int nvrtcGetCUBIN(void*, char* code) { return strcpy(code, source.c_str()), 0; }
int nvrtcDestroyProgram() { return 0; }

// What the imitations of torch and CuPy are made of.
int64_t imitation_now() { return now; }
void imitation_copy(int stream) { copy_or_set(false, stream); }
void imitation_add(int stream, unsigned* runs) {
  launch(0, "cudaLaunchKernel", {"add", uintptr_t(stream), runs, 1500}, fault == "runtime-unseen");
}
void imitation_wait(int waiting, int other) {
  if (!capturing[other]) {
    free_at[waiting] = std::max(free_at[waiting], free_at[other]);
  } else if (!capturing[waiting]) {
    capturing[waiting] = true;
    if (fault != "side-stream-unseen") standin_join_capture(waiting, other);
  }
}
void imitation_synchronize() {
  if (!captured.empty()) standin::violation("synchronising invalidates a capture");
  for (const auto& [stream, time] : free_at) now = std::max(now, time);
  standin_set_time(now += 1000);
}
void imitation_begin_capture(int stream) {
  capturing[stream] = true;
  standin_begin_capture(stream);
}
int imitation_end_capture(int stream) {
  const uintptr_t executable = standin_instantiate(standin_end_capture(stream, false));
  graphs[executable] = std::move(captured);
  captured.clear();
  capturing.clear();
  return executable;
}
void imitation_replay(int executable, int stream) {
  const Span call = make_call("cudaGraphLaunch");
  const bool lost = ++replays > 1000 && fault == "later-replays-lost";
  std::vector<int64_t> times{call.start, call.end};
  for (const Kernel& kernel : graphs.at(executable)) {
    imitation_wait(kernel.stream, stream);
    const Span ran = execute(kernel);
    times.insert(times.end(), {lost ? standin::kDropped : ran.start, ran.end});
    times.push_back(kernel.stream);
  }
  standin_launch_graph(executable, times.data());
}
void imitation_profile(const char* path) {
  if (profile) fclose(profile);
  profile = path ? fopen(path, "w") : nullptr;
}
}
