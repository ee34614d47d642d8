#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <vector>

#include "cupti_library.h"
#include "kernel_name_ids.h"
#include "recorder.h"

namespace gpuprobe {

// CUPTI's activity API: turns its buffers into OperationRecords. One for each process.
class CuptiTracer final : public Tracer {
 public:
  int64_t now() override;
  bool enable() override;
  void disable() override;
  bool synchronize() override;
  bool flush(bool unfinished_too) override;

  // The contexts that work was launched into are those that closing a window waits for.
  void context_used(CUcontext context);
  void context_destroyed(CUcontext context);

  CuptiLibrary cupti{};
  // Null unless we hold CUPTI, and may call it.
  std::atomic<CUpti_SubscriberHandle> subscriber{nullptr};
  uint32_t version = 0;

 private:
  static void CUPTIAPI buffer_requested(uint8_t** buffer, size_t* size, size_t* max_records);
  static void CUPTIAPI buffer_completed(CUcontext context, uint32_t stream, uint8_t* buffer,
                                        size_t size, size_t valid_bytes);
  bool succeeded(const char* call, CUptiResult result);
  void store_records(uint8_t* buffer, size_t valid_bytes);

  bool callbacks_registered_ = false;
  std::atomic<bool> buffer_was_requested_{false};
  std::mutex storing_mutex_;
  KernelNameIds name_ids_;
  TimedOperations timed_;
  std::vector<NodeMarks::Replayed> replayed_;
  std::mutex buffers_mutex_;
  std::vector<uint8_t*> spare_buffers_;
  std::atomic<CUcontext> last_context_{nullptr};
  std::mutex contexts_mutex_;
  std::set<CUcontext> contexts_;
};

}  // namespace gpuprobe
