#include "marks.h"

#include <cstdlib>
#include <string_view>

namespace gpuprobe {
namespace {

constexpr size_t kDeepest = 15, kMostNodes = 1 << 18;
constexpr Handle kNoOwner = nullptr;

// The first is never written, and stands for no mark.
thread_local Mark open_marks[kDeepest + 1];
thread_local size_t depth;

}  // namespace

void begin_mark(Mark mark) {
  if (!mark.layer) mark.layer = current_mark().layer;
  if (++depth <= kDeepest) open_marks[depth] = mark;
}

void end_mark() { depth -= depth > 0; }
Mark current_mark() { return depth <= kDeepest ? open_marks[depth] : Mark{}; }

void LaunchMarks::launching(uint32_t correlation, Mark mark, const Message& message) {
  if (mark || message) {
    // Its pages take memory only once they are written.
    std::call_once(allocated_, [&] {
      entries_ = static_cast<std::atomic<Entry>*>(calloc(kEntries, sizeof(std::atomic<Entry>)));
    });
  }
  if (message) {
    std::lock_guard lock(mutex_);
    if (messages_.size() == kMostMessages) messages_.clear();  // Their records were lost.
    messages_[correlation] = message;
  }
  // A launch with no mark is noted too, since ids wrap.
  if (auto* entries = entries_.load(std::memory_order_acquire)) {
    const Entry entry{correlation, mark.layer, uint8_t(mark.operator_), bool(message)};
    entries[correlation % kEntries].store(entry, std::memory_order_relaxed);
  }
}

void LaunchMarks::mark(TimedOperations& timed) {
  const auto* entries = entries_.load(std::memory_order_acquire);
  if (!entries) return;
  OperationRecord& operation = timed.operations.back();
  const Entry entry = entries[operation.correlation % kEntries].load(std::memory_order_relaxed);
  if (entry.correlation != operation.correlation) return;
  operation.mark = {entry.layer, entry.operator_};
  if (!entry.has_message) return;
  std::lock_guard lock(mutex_);
  if (const auto found = messages_.extract(entry.correlation)) {
    timed.messages.push_back({timed.operations.size() - 1, found.mapped()});
  }
}

void NodeMarks::Table::forget(Handle owner) {
  const auto found = by_owner.find(owner);
  if (found == by_owner.end()) return;
  for (const uint64_t id : found->second) nodes.erase(id);
  by_owner.erase(found);
}

void NodeMarks::give_up() {
  given_up_ = true;
  in_use_ = false;
  defined_ = running_ = {};
}

const char* NodeMarks::add(Table& table, Handle owner, uint64_t id, Node node) {
  if (given_up_ || !id) return nullptr;
  if (table.nodes.size() == kMostNodes) table.forget(kNoOwner);
  if (table.nodes.size() == kMostNodes) {
    return "The graphs have more kernels than can be marked, so the layers of some are inferred, "
           "and some collectives lack their size and group.";
  }
  if (table.nodes.emplace(id, node).second) {
    table.by_owner[owner].push_back(id);
    in_use_ = true;
    return nullptr;
  }
  give_up();
  return "CUPTI gave two graph nodes one id, so the layers of replayed kernels are inferred, and "
         "their collectives lack sizes and groups.";
}

void NodeMarks::captured(Handle graph, uint64_t node, Mark mark, const Message& message,
                         const char* name) {
  if (!name) return;
  const auto name_hash = uint32_t(std::hash<std::string_view>()(name));
  std::unique_lock lock(mutex_);
  const char* problem = add(defined_, graph, node, {mark, name_hash, message});
  lock.unlock();
  if (problem) log_.problem(problem);
}

void NodeMarks::begin_cloning() {
  if (!are_in_use()) return;
  std::lock_guard lock(mutex_);
  cloning_[std::this_thread::get_id()].clear();
}

void NodeMarks::cloned(uint64_t node, uint64_t original) {
  std::lock_guard lock(mutex_);
  const auto clones = cloning_.find(std::this_thread::get_id());
  if (clones == cloning_.end() || clones->second.size() == kMostNodes) return;
  const auto found = defined_.nodes.find(original);
  // One with no mark is kept too, so that its id cannot pass for a marked node's.
  clones->second.push_back({node, found == defined_.nodes.end() ? Node{} : found->second});
}

void NodeMarks::adopt_clones(Table& table, Handle owner) {
  const char* problem = nullptr;
  std::unique_lock lock(mutex_);
  const auto clones = cloning_.extract(std::this_thread::get_id());
  if (!clones) return;
  table.forget(owner);
  for (const Clone& clone : clones.mapped()) {
    if (!clone.node.mark && !clone.node.message && !table.nodes.count(clone.id)) continue;
    if (const char* found = add(table, owner, clone.id, clone.node)) problem = found;
  }
  lock.unlock();
  if (problem) log_.problem(problem);
}

void NodeMarks::graph_cloned(Handle clone) { adopt_clones(defined_, clone); }
void NodeMarks::instantiated(Handle executable) { adopt_clones(running_, executable); }

void NodeMarks::graph_destroyed(Handle graph) {
  std::lock_guard lock(mutex_);
  defined_.forget(graph);
}

void NodeMarks::updated(Handle executable) {
  std::lock_guard lock(mutex_);
  running_.forget(executable);
}

void NodeMarks::executable_destroyed(Handle executable) {
  std::lock_guard lock(mutex_);
  if (const auto own = running_.by_owner.extract(executable)) {
    std::vector<uint64_t>& left = running_.by_owner[kNoOwner];
    left.insert(left.end(), own.mapped().begin(), own.mapped().end());
  }
}

void NodeMarks::mark(const std::vector<Replayed>& kernels, TimedOperations& timed) {
  auto& [operations, messages] = timed;
  const size_t eager_messages = messages.size();
  std::unique_lock lock(mutex_);
  bool names_agree = true;
  for (const Replayed& kernel : kernels) {
    const auto found = running_.nodes.find(kernel.node);
    if (found == running_.nodes.end()) continue;
    names_agree &= found->second.name_hash == uint32_t(kernel.name_hash);
    operations[kernel.row].mark = found->second.mark;
    if (!found->second.message) continue;
    messages.push_back({kernel.row, found->second.message});
    messages.back().message.replayed = 1;
  }
  if (names_agree) return;
  // Then those whose names do agree may be another layer's.
  give_up();
  lock.unlock();
  for (const Replayed& kernel : kernels) operations[kernel.row].mark = {};
  messages.resize(eager_messages);
  log_.problem(
      "A graph node ran another kernel than was captured, so the layers of replayed kernels are "
      "inferred, and their collectives lack sizes and groups.");
}

}  // namespace gpuprobe
