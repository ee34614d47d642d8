#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <mutex>
#include <random>
#include <set>
#include <thread>
#include <vector>

#include "standin.h"

namespace standin {

std::atomic<int64_t> clock_ns{1};
std::atomic<bool> flush_is_hanging{false};
std::atomic<int> disabled_by_thread{0};
thread_local const NodeHandle* valid_nodes[2];

namespace {

constexpr size_t kRecordsPerBuffer = 700;
constexpr int64_t kSpoiledByNs = 5'000'000;

struct State {
  std::atomic<CUpti_CallbackFunc> callback{nullptr};
  std::atomic<bool> enabled_ids[CUPTI_CB_DOMAIN_SIZE][CUPTI_DRIVER_TRACE_CBID_SIZE] = {};
  std::atomic<bool> dead{false};
  std::atomic<size_t> dropped{0};
  CUpti_BuffersCallbackRequestFunc request = nullptr;
  CUpti_BuffersCallbackCompleteFunc complete = nullptr;

  struct Buffer {
    uint8_t* memory;
    size_t size;
    std::vector<Operation> operations;
  };
  std::mutex mutex;
  std::set<CUpti_ActivityKind> kinds;
  std::vector<Buffer> buffers;
  bool buffer_ever_requested = false;
  int64_t last_end = 0;
  int64_t synchronized_until = 0;
  std::mt19937 random{1};
};
State& state = *new State;
thread_local int callback_depth;

uint32_t version() {
  const char* chosen = getenv("STANDIN_VERSION");
  return chosen ? atoi(chosen) : 130001;
}

// A kernel record has 208 bytes in CUDA 12 and grows with each release of 13.
size_t record_bytes(CUpti_ActivityKind kind) {
  if (kind == CUPTI_ACTIVITY_KIND_MEMCPY) return sizeof(CUpti_ActivityMemcpy7);
  if (kind == CUPTI_ACTIVITY_KIND_MEMSET) return sizeof(CUpti_ActivityMemset5);
  if (version() < 130000) return sizeof(CUpti_ActivityKernel9);
  return version() < 130400 ? sizeof(CUpti_ActivityKernel10) : sizeof(CUpti_ActivityKernel13);
}

bool finished(const Operation& operation) {
  return operation.end <= std::max(clock_ns.load(), state.synchronized_until);
}

template <class Record>
Record describe(const Operation& operation) {
  Record record{};
  record.kind = operation.kind;
  record.start = operation.start;
  record.end = operation.end;
  record.streamId = operation.stream;
  record.correlationId = operation.correlation;
  return record;
}

size_t write_record(const Operation& operation, uint8_t* place) {
  const size_t bytes = record_bytes(operation.kind);
  if (operation.kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
    const auto record = describe<CUpti_ActivityMemcpy7>(operation);
    memcpy(place, &record, bytes);
  } else if (operation.kind == CUPTI_ACTIVITY_KIND_MEMSET) {
    const auto record = describe<CUpti_ActivityMemset5>(operation);
    memcpy(place, &record, bytes);
  } else {
    auto record = describe<CUpti_ActivityKernel13>(operation);
    record.name = operation.name;
    record.graphNodeId = operation.node;
    memcpy(place, &record, bytes);
  }
  return bytes;
}

enum class Which { Full, Finished, All };

// As cupti_activity.h says, an unforced flush keeps any buffer that holds an unfinished record.
// Order is not guaranteed (kineto #1354), and neither is the thread.
void deliver(Which which) {
  std::vector<State::Buffer> ready, kept;
  for (State::Buffer& buffer : state.buffers) {
    const auto& operations = buffer.operations;
    const bool done = std::all_of(operations.begin(), operations.end(), finished);
    const bool due = which == Which::Finished || operations.size() == kRecordsPerBuffer;
    (which == Which::All || (done && due) ? ready : kept).push_back(std::move(buffer));
  }
  state.buffers = std::move(kept);
  std::shuffle(ready.begin(), ready.end(), state.random);
  for (State::Buffer& buffer : ready) {
    std::shuffle(buffer.operations.begin(), buffer.operations.end(), state.random);
    size_t used = 0;
    for (Operation operation : buffer.operations) {
      if (!finished(operation)) operation.start = operation.end = 0;
      used += write_record(operation, buffer.memory + used);
    }
    std::thread([&] {
      callback_depth += 1;
      state.complete(nullptr, 0, buffer.memory, buffer.size, used);
    }).join();
  }
}

void check_usable(const char* call) {
  if (state.dead) violation("CUPTI was called after its fatal error");
  if (inside_callback()) violation(call);
}

}  // namespace

void violation(const char* what) {
  fprintf(stderr, "stand-in: violation: %s\n", what);
  abort();
}

bool inside_callback() { return callback_depth > 0; }

void fire(CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) {
  const CUpti_CallbackFunc callback = state.callback;
  if (!callback || state.dead || !state.enabled_ids[domain][id]) return;
  callback_depth += 1;
  callback(nullptr, domain, id, data);
  callback_depth -= 1;
}

// Whether an operation is recorded is settled when it is launched.
void run_on_gpu(const Operation& operation) {
  std::lock_guard lock(state.mutex);
  state.last_end = std::max(state.last_end, operation.end);
  if (state.dead || !state.kinds.count(operation.kind)) return;
  if (operation.start == kDropped) {
    state.dropped += 1;
    return;
  }
  if (state.buffers.empty() || state.buffers.back().operations.size() == kRecordsPerBuffer) {
    deliver(Which::Full);
    State::Buffer buffer{};
    size_t max_records;
    state.request(&buffer.memory, &buffer.size, &max_records);
    if (!buffer.memory || reinterpret_cast<uintptr_t>(buffer.memory) % 8 ||
        buffer.size < kRecordsPerBuffer * sizeof(CUpti_ActivityKernel13)) {
      violation("a null, misaligned or small buffer");
    }
    state.buffer_ever_requested = true;
    state.buffers.push_back(buffer);
  }
  state.buffers.back().operations.push_back(operation);
}

bool is_tracing() {
  std::lock_guard lock(state.mutex);
  return !state.kinds.empty();
}

void wait_for_gpu() {
  std::lock_guard lock(state.mutex);
  state.synchronized_until = state.last_end;
}

void shut_down() {
  CUpti_StateData data{};
  data.notification = {CUPTI_ERROR_UNKNOWN, "made-up fatal error"};
  fire(CUPTI_CB_DOMAIN_STATE, CUPTI_CBID_STATE_FATAL_ERROR, &data);
  state.dead = true;
}

}  // namespace standin

using namespace standin;

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback, void*) {
  if (state.callback || getenv("STANDIN_TAKEN")) {
    return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  }
  state.callback = callback;
  *handle = reinterpret_cast<CUpti_SubscriberHandle>(&state);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) {
  state.callback = nullptr;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle handle,
                                CUpti_CallbackDomain domain, CUpti_CallbackId id) {
  if (static_cast<void*>(handle) != &state) violation("an invalid subscriber");
  if (domain == CUPTI_CB_DOMAIN_RUNTIME_API) violation("runtime launches would count twice");
  // A release refuses the ids that came after it.
  const CUpti_CallbackId ids = version() < 17       ? 650
                               : version() < 130300 ? 800
                                                    : CUPTI_DRIVER_TRACE_CBID_SIZE;
  if (id >= ids) return CUPTI_ERROR_INVALID_PARAMETER;
  state.enabled_ids[domain][id] = enable;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain, uint32_t id, const char** name) {
  if (id >= CUPTI_DRIVER_TRACE_CBID_SIZE) return CUPTI_ERROR_INVALID_PARAMETER;
  *name = id == CUPTI_DRIVER_TRACE_CBID_cuMemcpyAsync     ? "cuMemcpyAsync"
          : id == CUPTI_DRIVER_TRACE_CBID_cuMemsetD8Async ? "cuMemsetD8Async"
                                                          : "cuSomethingElse";
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetVersion(uint32_t* result) {
  if (!state.callback) violation("13.2 crashes in cuptiGetVersion when it cannot initialise");
  *result = version();
  return CUPTI_SUCCESS;
}

// As 13.3 and later do without a device, it leaves the string alone.
CUptiResult cuptiGetResultString(CUptiResult, const char**) { return CUPTI_ERROR_UNKNOWN; }

CUptiResult cuptiGetTimestamp(uint64_t* time) {
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  *time = getenv("STANDIN_WALL_CLOCK") ? now.tv_sec * 1'000'000'000 + now.tv_nsec : clock_ns.load();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetDeviceId(CUcontext, uint32_t* device) {
  *device = 0;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetGraphNodeId(CUgraphNode node, uint64_t* id) {
  if (!node) return CUPTI_ERROR_INVALID_PARAMETER;
  const auto* handle = reinterpret_cast<const NodeHandle*>(node);
  if (handle != valid_nodes[0] && handle != valid_nodes[1]) violation("a node of another callback");
  *id = handle->id;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  std::lock_guard lock(state.mutex);
  if (!state.buffers.empty() && !getenv("STANDIN_ALLOW_THEFT")) {
    violation("the new consumer would be handed the old one's buffers");
  }
  state.buffers.clear();
  state.request = request;
  state.complete = complete;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  check_usable("tracing was enabled inside a callback");
  if (kind == CUPTI_ACTIVITY_KIND_KERNEL) violation("this kind serialises kernels");
  if (kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE) violation("this kind hides graph nodes for good");
  if (getenv("STANDIN_NO_ACTIVITY") || !state.request) return CUPTI_ERROR_NOT_COMPATIBLE;
  std::lock_guard lock(state.mutex);
  state.kinds.insert(kind);
  return CUPTI_SUCCESS;
}

// Operations in flight get end times that are milliseconds late, with no error.
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  check_usable("tracing was disabled inside a callback");
  if (version() == 130000) violation("13.0.0 can deadlock in cuptiActivityDisable");
  std::lock_guard lock(state.mutex);
  state.kinds.erase(kind);
  disabled_by_thread = gettid();
  for (State::Buffer& buffer : state.buffers) {
    for (Operation& operation : buffer.operations) {
      if (operation.kind == kind && !finished(operation)) operation.end += kSpoiledByNs;
    }
  }
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t flag) {
  if (inside_callback()) violation("a flush inside a callback");
  if (getenv("STANDIN_FLUSH_HANGS") && gettid() != getpid()) {
    flush_is_hanging = true;
    while (true) pause();
  }
  std::lock_guard lock(state.mutex);
  if (!state.buffer_ever_requested) violation("a flush before the first buffer can deadlock");
  deliver(flag & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED ? Which::All : Which::Finished);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t valid, CUpti_Activity** record) {
  uint8_t* next =
      *record ? reinterpret_cast<uint8_t*>(*record) + record_bytes((*record)->kind) : buffer;
  if (next >= buffer + valid) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = reinterpret_cast<CUpti_Activity*>(next);
  return CUPTI_SUCCESS;
}

// The count is reset by reading it.
CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* dropped) {
  *dropped = state.dropped.exchange(0);
  return CUPTI_SUCCESS;
}
