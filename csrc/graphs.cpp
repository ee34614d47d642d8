#include "graphs.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace gpuprobe {
namespace {

using namespace std::chrono_literals;

// Some programs make and destroy graphs for as long as they run. Those of start-up stay.
constexpr size_t kMostGraphs = 16384, kMostCaptures = 16384, kLatestCaptures = 256;
constexpr auto kBetweenCountsOfReplays = 2s;
constexpr auto kIdle = 80ms;

}  // namespace

void Graphs::capture_began(Handle stream, int64_t time) {
  std::lock_guard lock(mutex_);
  open_captures_[stream] = {time, std::this_thread::get_id()};
}

bool Graphs::capture_ended(Handle stream, Handle graph, int64_t time) {
  std::lock_guard lock(mutex_);
  const auto open = open_captures_.find(stream);
  if (open == open_captures_.end()) return false;
  const int64_t start = open->second.start;
  open_captures_.erase(open);
  add_to(graph ? log_.header().captures : log_.header().failed_captures, 1);
  if (captures_.size() == kMostCaptures) captures_.erase(captures_.end() - kLatestCaptures);
  captures_.push_back({start, time, graph != nullptr});
  new_captures_ = std::min(new_captures_ + 1, captures_.size());
  if (graph) {
    definitions_[graph].capture_start = start;
    definitions_[graph].capture_end = time;
  }
  return true;
}

bool Graphs::captures_here(Handle stream) {
  std::lock_guard lock(mutex_);
  return std::any_of(open_captures_.begin(), open_captures_.end(), [&](const auto& open) {
    return open.first == stream || open.second.thread == std::this_thread::get_id();
  });
}

void Graphs::node_created(Handle graph, NodeKind kind) {
  std::lock_guard lock(mutex_);
  Definition& definition = definitions_[graph];
  definition.nodes += 1;
  definition.kernel_nodes += kind == NodeKind::Kernel;
  definition.hides_kernels |= kind == NodeKind::HidesKernels;
}

void Graphs::kernel_captured(Handle graph, const Kernel& kernel) {
  std::lock_guard lock(mutex_);
  add_kernel(definitions_[graph].captured, kernel);
}

void Graphs::cloned(Handle clone, Handle original) {
  std::lock_guard lock(mutex_);
  const Definition copy = definitions_[original];
  definitions_[clone] = copy;
}

void Graphs::destroyed(Handle graph) {
  std::lock_guard lock(mutex_);
  definitions_.erase(graph);
}

GraphRecord Graphs::describe(Handle graph, int64_t time) const {
  GraphRecord record{};
  record.instantiated = time;
  const auto found = definitions_.find(graph);
  if (found == definitions_.end()) return record;
  const Definition& definition = found->second;
  record.contents = definition.captured;
  // Kernel nodes added without a launch call count, though their names are not known.
  record.contents.kernels = std::max(definition.kernel_nodes, definition.captured.kernels);
  record.nodes = definition.nodes;
  record.sized = definition.nodes > 0 && !definition.hides_kernels;
  record.capture_start = definition.capture_start;
  record.capture_end = definition.capture_end;
  return record;
}

void Graphs::store(Handle executable, GraphRecord record) {
  retire(executable, record.instantiated);
  record.id = ++last_id_;
  executables_[executable] = &(by_id_[record.id] = {record, 0});
  changed_.insert(record.id);
}

void Graphs::retire(Handle executable, int64_t time) {
  const auto found = executables_.find(executable);
  if (found == executables_.end()) return;
  const uint64_t id = found->second->record.id;
  found->second->record.destroyed = time;
  executables_.erase(found);
  changed_.insert(id);
  if (by_id_.size() <= kMostGraphs) return;
  by_id_.erase(id);
  changed_.erase(id);
  add_to(log_.header().forgotten_graphs, 1);
}

void Graphs::instantiated(Handle executable, Handle graph, int64_t time) {
  std::lock_guard lock(mutex_);
  store(executable, describe(graph, time));
}

// Earlier replays refer to the old record, so changed contents make a new one.
void Graphs::updated(Handle executable, Handle graph, int64_t time) {
  std::lock_guard lock(mutex_);
  const GraphRecord record = describe(graph, time);
  const auto old = executables_.find(executable);
  if (old == executables_.end() ||
      memcmp(&old->second->record.contents, &record.contents, sizeof(Contents)) != 0) {
    store(executable, record);
  }
}

void Graphs::executable_destroyed(Handle executable, int64_t time) {
  std::lock_guard lock(mutex_);
  retire(executable, time);
}

std::optional<Contents> Graphs::replayed(Handle executable) {
  std::lock_guard lock(mutex_);
  const auto found = executables_.find(executable);
  if (found == executables_.end()) return std::nullopt;
  auto& [record, replays_stored] = *found->second;
  if (record.replays == replays_stored) replayed_.push_back(record.id);
  if (record.replays++ == 0) changed_.insert(record.id);
  was_replayed_ = true;
  return record.sized ? std::optional(record.contents) : std::nullopt;
}

Graphs::Tables Graphs::all() {
  std::lock_guard lock(mutex_);
  Tables tables{{}, {captures_.begin(), captures_.end()}};
  tables.graphs.reserve(by_id_.size());
  for (const auto& [id, executable] : by_id_) tables.graphs.push_back(executable.record);
  return tables;
}

Graphs::Tables Graphs::take_changes(bool is_last) {
  const auto now = std::chrono::steady_clock::now();
  std::lock_guard lock(mutex_);
  if (std::exchange(was_replayed_, false)) idle_from_ = now + kIdle;
  if (is_last || now >= std::min(replays_due_, idle_from_)) {
    changed_.insert(replayed_.begin(), replayed_.end());
    replayed_.clear();
    replays_due_ = now + kBetweenCountsOfReplays;
  }
  Tables tables{{}, {captures_.end() - std::exchange(new_captures_, 0), captures_.end()}};
  for (const uint64_t id : std::exchange(changed_, {})) {
    if (const auto found = by_id_.find(id); found != by_id_.end()) {
      tables.graphs.push_back(found->second.record);
      found->second.replays_stored = found->second.record.replays;
    }
  }
  return tables;
}

}  // namespace gpuprobe
