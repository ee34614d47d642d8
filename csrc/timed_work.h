#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "format.h"

namespace gpuprobe {

struct Window {
  uint32_t id;
  Cause cause;
  int64_t start;
  int64_t working_step;
};

struct TimedOperations {
  std::vector<OperationRecord> operations;
  std::vector<MessageRecord> messages;
};

// The calls and GPU records of timing windows, on their way to the keeper.
class TimedWork {
 public:
  struct Batch {
    Window window;
    std::vector<CallRecord> calls;
    std::vector<OperationRecord> operations;
    std::vector<MessageRecord> messages;
  };

  explicit TimedWork(std::function<void()> wake_keeper) : wake_keeper_(std::move(wake_keeper)) {}

  void open(const Window& window);
  // These return false if the keeper is so far behind that nothing more is taken.
  bool add(const CallRecord& call);
  bool add(const TimedOperations& timed);
  // 0 once there are too many.
  uint32_t name_id(std::string_view name);

  std::vector<Batch> take();
  std::string name(uint32_t id);
  void hurry() { wake_keeper_(); }

 private:
  Batch* batch_with_room();

  const std::function<void()> wake_keeper_;
  std::mutex mutex_;
  Window window_{};
  std::vector<Batch> batches_;

  std::mutex names_mutex_;
  std::unordered_map<std::string, uint32_t> name_ids_;
  std::vector<const std::string*> names_;
  size_t name_bytes_ = 0;
};

}  // namespace gpuprobe
