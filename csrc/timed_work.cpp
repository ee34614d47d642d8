#include "timed_work.h"

#include <utility>

namespace gpuprobe {
namespace {

constexpr size_t kRecordsInABatch = 8192, kMostBatches = 64;
constexpr size_t kMostNameBytes = 16 << 20;

}  // namespace

void TimedWork::open(const Window& window) {
  std::lock_guard lock(mutex_);
  window_ = window;
  if (batches_.size() < kMostBatches) batches_.push_back({window, {}, {}, {}});
}

TimedWork::Batch* TimedWork::batch_with_room() {
  Batch* last = batches_.empty() ? nullptr : &batches_.back();
  if (last && last->window.id == window_.id &&
      last->calls.size() + last->operations.size() < kRecordsInABatch) {
    return last;
  }
  if (batches_.size() == kMostBatches) return nullptr;
  if (last) wake_keeper_();
  batches_.push_back({window_, {}, {}, {}});
  return &batches_.back();
}

bool TimedWork::add(const CallRecord& call) {
  std::lock_guard lock(mutex_);
  Batch* batch = batch_with_room();
  if (!batch) return false;
  batch->calls.reserve(kRecordsInABatch);
  batch->calls.push_back(call);
  return true;
}

bool TimedWork::add(const TimedOperations& timed) {
  const auto& [operations, messages] = timed;
  if (operations.empty()) return true;
  std::lock_guard lock(mutex_);
  Batch* batch = batch_with_room();
  if (!batch) return false;
  for (const auto& [row, message] : messages) {
    batch->messages.push_back({batch->operations.size() + row, message});
  }
  batch->operations.reserve(kRecordsInABatch + operations.size());
  batch->operations.insert(batch->operations.end(), operations.begin(), operations.end());
  return true;
}

std::vector<TimedWork::Batch> TimedWork::take() {
  std::lock_guard lock(mutex_);
  return std::exchange(batches_, {});
}

uint32_t TimedWork::name_id(std::string_view name) {
  std::string key(name);
  std::lock_guard lock(names_mutex_);
  if (const auto found = name_ids_.find(key); found != name_ids_.end()) return found->second;
  if ((name_bytes_ += name.size()) > kMostNameBytes) return 0;
  names_.push_back(&name_ids_.emplace(std::move(key), names_.size() + 1).first->first);
  return names_.size();
}

std::string TimedWork::name(uint32_t id) {
  std::lock_guard lock(names_mutex_);
  return *names_.at(id - 1);
}

}  // namespace gpuprobe
