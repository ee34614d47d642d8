#include "cupti_tracer.h"

#include <dlfcn.h>

#include <cstdlib>

namespace gpuprobe {
namespace {

constexpr size_t kBufferBytes = 1 << 20;
constexpr size_t kMaxSpareBuffers = 4;
// This release can deadlock in cuptiActivityDisable and crash in a flush.
constexpr uint32_t kVersionUnsafeForWindows = 130000;
constexpr uint32_t kVersionOfCuda12 = 18;

// Never KERNEL, which serialises, nor GRAPH_TRACE, which hides a graph's kernels for good.
constexpr CUpti_ActivityKind kKinds[] = {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
                                         CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMCPY2,
                                         CUPTI_ACTIVITY_KIND_MEMSET};

// Records only grow at their end, so the layouts of CUDA 12.0 read every later release.
using KernelActivity = CUpti_ActivityKernel9;
using CopyActivity = CUpti_ActivityMemcpy5;
using PeerCopyActivity = CUpti_ActivityMemcpyPtoP4;
using SetActivity = CUpti_ActivityMemset4;

template <class Old, class New>
constexpr bool kSameOffsets =
    offsetof(Old, start) == offsetof(New, start) && offsetof(Old, end) == offsetof(New, end) &&
    offsetof(Old, deviceId) == offsetof(New, deviceId) &&
    offsetof(Old, streamId) == offsetof(New, streamId) &&
    offsetof(Old, correlationId) == offsetof(New, correlationId);

static_assert(kSameOffsets<KernelActivity, CUpti_ActivityKernel13> &&
              offsetof(KernelActivity, graphNodeId) ==
                  offsetof(CUpti_ActivityKernel13, graphNodeId) &&
              offsetof(KernelActivity, name) == offsetof(CUpti_ActivityKernel13, name));
static_assert(kSameOffsets<CopyActivity, CUpti_ActivityMemcpy7>);
static_assert(kSameOffsets<PeerCopyActivity, CUpti_ActivityMemcpyPtoP5>);
static_assert(kSameOffsets<SetActivity, CUpti_ActivityMemset5>);

template <class Activity>
OperationRecord read_operation(const CUpti_Activity* record, OperationKind kind) {
  const auto* activity = reinterpret_cast<const Activity*>(record);
  OperationRecord operation{};
  operation.kind = kind;
  operation.device = activity->deviceId;
  operation.correlation = activity->correlationId;
  operation.start = activity->start;
  operation.end = activity->end;
  operation.stream = activity->streamId;
  return operation;
}

bool read_operation(const CUpti_Activity* record, OperationRecord& operation) {
  switch (record->kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
      operation = read_operation<KernelActivity>(record, OperationKind::Kernel);
      return true;
    case CUPTI_ACTIVITY_KIND_MEMCPY:
      operation = read_operation<CopyActivity>(record, OperationKind::Memory);
      return true;
    case CUPTI_ACTIVITY_KIND_MEMCPY2:
      operation = read_operation<PeerCopyActivity>(record, OperationKind::Memory);
      return true;
    case CUPTI_ACTIVITY_KIND_MEMSET:
      operation = read_operation<SetActivity>(record, OperationKind::Memory);
      return true;
    default:
      return false;
  }
}

Recorder& recorder() { return PerProcess<Recorder>::get(); }

}  // namespace

int64_t CuptiTracer::now() {
  uint64_t time = 0;
  return cupti.get_timestamp(&time) == CUPTI_SUCCESS && time ? int64_t(time) : realtime_ns();
}

bool CuptiTracer::succeeded(const char* call, CUptiResult result) {
  if (result == CUPTI_SUCCESS) return true;
  recorder().log.problem("Timing stopped, and launches were still counted: " +
                         cupti.describe(call, result));
  return false;
}

bool CuptiTracer::enable() {
  if (version == kVersionUnsafeForWindows) {
    recorder().log.problem(
        "No kernels were timed, because CUPTI 13.0.0 can deadlock when tracing stops; launches "
        "were still counted. Use CUPTI 13.0 Update 1 or later.");
    return false;
  }
  if (version < kVersionOfCuda12) {
    recorder().log.problem(
        "No kernels were timed, because this CUPTI is too old; launches were still counted. Use "
        "the CUPTI of CUDA 12 or 13.");
    return false;
  }
  if (!callbacks_registered_) {
    callbacks_registered_ =
        succeeded("cuptiActivityRegisterCallbacks",
                  cupti.register_buffer_callbacks(buffer_requested, buffer_completed));
    if (!callbacks_registered_) return false;
  }
  for (const CUpti_ActivityKind kind : kKinds) {
    if (!succeeded("cuptiActivityEnable", cupti.enable_activity(kind))) return false;
  }
  return true;
}

void CuptiTracer::disable() {
  if (!callbacks_registered_) return;
  for (const CUpti_ActivityKind kind : kKinds) cupti.disable_activity(kind);
}

// Flushing can deadlock if CUPTI has never asked for a buffer.
bool CuptiTracer::flush(bool unfinished_too) {
  if (!buffer_was_requested_) return true;
  return succeeded("cuptiActivityFlushAll",
                   cupti.flush_all(unfinished_too ? CUPTI_ACTIVITY_FLAG_FLUSH_FORCED : 0));
}

void CuptiTracer::context_used(CUcontext context) {
  if (!context || last_context_.load(std::memory_order_relaxed) == context) return;
  std::lock_guard lock(contexts_mutex_);
  contexts_.insert(context);
  last_context_ = context;
}

void CuptiTracer::context_destroyed(CUcontext context) {
  std::lock_guard lock(contexts_mutex_);
  contexts_.erase(context);
  last_context_ = nullptr;
}

bool CuptiTracer::synchronize() {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  const auto symbol = [&](const char* name) { return driver ? dlsym(driver, name) : nullptr; };
  const auto push = reinterpret_cast<CUresult (*)(CUcontext)>(symbol("cuCtxPushCurrent_v2"));
  const auto pop = reinterpret_cast<CUresult (*)(CUcontext*)>(symbol("cuCtxPopCurrent_v2"));
  const auto wait = reinterpret_cast<CUresult (*)()>(symbol("cuCtxSynchronize"));
  CUresult result = push && pop && wait ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;

  std::unique_lock lock(contexts_mutex_);
  const std::set<CUcontext> contexts = contexts_;
  lock.unlock();
  // The thread that marks steps need not have a current context, and must keep the one it has.
  for (CUcontext context : contexts) {
    if (result != CUDA_SUCCESS || (result = push(context)) != CUDA_SUCCESS) break;
    result = wait();
    pop(&context);
  }
  if (result == CUDA_SUCCESS) return true;
  recorder().log.problem(
      "Timing stopped, and launches were still counted: waiting for the GPU gave CUDA error " +
      std::to_string(int(result)) + ".");
  return false;
}

// Answering with null can crash CUPTI before 12.9, so spare buffers are kept for reuse.
void CUPTIAPI CuptiTracer::buffer_requested(uint8_t** buffer, size_t* size, size_t* max_records) {
  *buffer = nullptr;
  guarded([&] {
    CuptiTracer& self = PerProcess<CuptiTracer>::get();
    self.buffer_was_requested_ = true;
    std::lock_guard lock(self.buffers_mutex_);
    if (self.spare_buffers_.empty()) return;
    *buffer = self.spare_buffers_.back();
    self.spare_buffers_.pop_back();
  });
  if (!*buffer) *buffer = static_cast<uint8_t*>(malloc(kBufferBytes));
  *size = *buffer ? kBufferBytes : 0;
  *max_records = 0;
}

void CUPTIAPI CuptiTracer::buffer_completed(CUcontext context, uint32_t stream, uint8_t* buffer,
                                            size_t, size_t valid_bytes) {
  // In a forked child these are the parent's records.
  CuptiTracer* self = PerProcess<CuptiTracer>::existing();
  if (!self || !buffer) return;
  guarded([&] {
    self->store_records(buffer, valid_bytes);
    size_t dropped = 0;
    self->cupti.get_dropped_records(context, stream, &dropped);
    recorder().log.lose(Loss::CuptiDropped, dropped);

    std::lock_guard lock(self->buffers_mutex_);
    if (self->spare_buffers_.size() >= kMaxSpareBuffers) return;
    self->spare_buffers_.push_back(buffer);
    buffer = nullptr;
  });
  free(buffer);
}

void CuptiTracer::store_records(uint8_t* buffer, size_t valid_bytes) {
  Timing& timing = recorder().timing;
  TimedWork& work = recorder().timed_work;
  std::lock_guard lock(storing_mutex_);
  name_ids_.next_buffer();
  timed_.operations.clear();
  timed_.messages.clear();
  replayed_.clear();
  LaunchMarks& launch_marks = recorder().launch_marks;
  NodeMarks& node_marks = recorder().node_marks;
  const bool clock_held = timing.clock_held();
  uint64_t delivered = 0;
  CUpti_Activity* record = nullptr;
  while (valid_bytes && cupti.get_next_record(buffer, valid_bytes, &record) == CUPTI_SUCCESS) {
    delivered += 1;
    OperationRecord operation;
    if (!read_operation(record, operation) || !timing.admit(operation, clock_held)) continue;
    timed_.operations.push_back(operation);
    if (operation.kind != OperationKind::Kernel) {
      launch_marks.mark(timed_);
      continue;
    }
    const auto* kernel = reinterpret_cast<const KernelActivity*>(record);
    const auto name = name_ids_.find(work, kernel->name);
    timed_.operations.back().name = name.id;
    if (!kernel->graphNodeId) {
      launch_marks.mark(timed_);
    } else if (kernel->name && node_marks.are_in_use()) {
      replayed_.push_back({timed_.operations.size() - 1, kernel->graphNodeId, name.hash});
    }
  }
  node_marks.mark(replayed_, timed_);
  timing.store(timed_, delivered);
}

}  // namespace gpuprobe
