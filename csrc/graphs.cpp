#include "graphs.h"

#include <algorithm>
#include <cstring>

namespace gpuprobe {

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
  log_.append(CaptureRecord{0, graph != nullptr, start, time});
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
  if (GraphRecord* stored = log_.append(record)) executables_[executable] = stored;
}

void Graphs::retire(Handle executable, int64_t time) {
  const auto found = executables_.find(executable);
  if (found == executables_.end()) return;
  publish(found->second->destroyed, time);
  executables_.erase(found);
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
      memcmp(&old->second->contents, &record.contents, sizeof(Contents)) != 0) {
    store(executable, record);
  }
}

void Graphs::executable_destroyed(Handle executable, int64_t time) {
  std::lock_guard lock(mutex_);
  retire(executable, time);
}

const GraphRecord* Graphs::replayed(Handle executable) {
  std::lock_guard lock(mutex_);
  const auto found = executables_.find(executable);
  if (found == executables_.end()) return nullptr;
  add_to(found->second->replays, 1);
  return found->second;
}

}  // namespace gpuprobe
