// A libcupti that costs nothing: it takes the recorder's callbacks and calls them in a loop, so
// that what is measured is the recorder alone.
#include <cupti.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <string>
#include <vector>

namespace {

// About as many as a served model has, with names as long as mangled templates make them.
constexpr size_t kKernels = 300;
constexpr size_t kNameBytes = 200;

CUpti_CallbackFunc subscribed;
CUpti_BuffersCallbackRequestFunc request;
CUpti_BuffersCallbackCompleteFunc complete;
uint32_t correlation;
std::atomic<bool> window_opened;

const std::vector<std::string> names = [] {
  std::vector<std::string> made;
  for (size_t i = 0; i < kKernels; ++i) {
    made.push_back((i % 7 ? "gemm_" : "ncclDevKernel_AllReduce_") + std::to_string(i));
    made.back().resize(kNameBytes, 'x');
  }
  return made;
}();

int64_t wall_ns() { return std::chrono::system_clock::now().time_since_epoch().count(); }
int64_t steady_ns() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

void CUPTIAPI do_nothing(void*, CUpti_CallbackDomain, CUpti_CallbackId, const void*) {}

}  // namespace

extern "C" {

// Enters and leaves `count` kernel launches.
void bare_launch(int64_t count, bool empty_callback) {
  const volatile CUpti_CallbackFunc callback = empty_callback ? do_nothing : subscribed;
  cuLaunchKernel_params params{};
  CUresult result = CUDA_SUCCESS;
  uint64_t shared = 0;
  CUpti_CallbackData data{CUPTI_API_ENTER, "", &params, &result, "", CUcontext(8), 1, &shared, 0};
  for (size_t kernel = 0; count-- > 0; kernel = kernel + 1 < kKernels ? kernel + 1 : 0) {
    data.symbolName = names[kernel].c_str();
    params.f = CUfunction(data.symbolName);
    data.correlationId = ++correlation;
    for (const CUpti_ApiCallbackSite site : {CUPTI_API_ENTER, CUPTI_API_EXIT}) {
      data.callbackSite = site;
      callback(nullptr, CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, &data);
    }
  }
}

// Since the last call.
int bare_window_has_opened() { return window_opened.exchange(false); }

// Hands over one full buffer of kernel records. Returns the nanoseconds that it took for each.
double bare_deliver_buffer() {
  uint8_t* buffer;
  size_t size, most;
  request(&buffer, &size, &most);
  auto* records = reinterpret_cast<CUpti_ActivityKernel10*>(buffer);
  const size_t count = size / sizeof(*records);
  const int64_t now = wall_ns();
  for (size_t i = 0; i < count; ++i) {
    records[i] = {};
    records[i].kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    records[i].start = now + i;
    records[i].end = now + i + 1;
    records[i].name = names[i % kKernels].c_str();
  }
  const int64_t start = steady_ns();
  complete(nullptr, 0, buffer, size, count * sizeof(*records));
  return double(steady_ns() - start) / count;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback, void*) {
  subscribed = callback;
  *handle = CUpti_SubscriberHandle(&subscribed);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc on_request,
                                           CUpti_BuffersCallbackCompleteFunc on_complete) {
  request = on_request;
  complete = on_complete;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t valid, CUpti_Activity** record) {
  uint8_t* next =
      *record ? reinterpret_cast<uint8_t*>(*record) + sizeof(CUpti_ActivityKernel10) : buffer;
  if (next >= buffer + valid) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = reinterpret_cast<CUpti_Activity*>(next);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t* time) {
  *time = wall_ns();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetVersion(uint32_t* version) {
  *version = 130001;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) { return CUPTI_SUCCESS; }
CUptiResult cuptiEnableCallback(uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain,
                                CUpti_CallbackId) {
  return CUPTI_SUCCESS;
}
CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain, uint32_t, const char**) {
  return CUPTI_ERROR_INVALID_PARAMETER;
}
CUptiResult cuptiGetResultString(CUptiResult, const char**) { return CUPTI_ERROR_UNKNOWN; }
CUptiResult cuptiGetDeviceId(CUcontext, uint32_t*) { return CUPTI_ERROR_UNKNOWN; }
CUptiResult cuptiActivityEnable(CUpti_ActivityKind) {
  window_opened = true;
  return CUPTI_SUCCESS;
}
CUptiResult cuptiActivityDisable(CUpti_ActivityKind) { return CUPTI_SUCCESS; }
CUptiResult cuptiActivityFlushAll(uint32_t) { return CUPTI_SUCCESS; }
CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t*) {
  return CUPTI_SUCCESS;
}

// The same file serves as libcuda, for closing a window.
CUresult cuCtxPushCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { return CUDA_SUCCESS; }
CUresult cuCtxSynchronize() { return CUDA_SUCCESS; }
}
