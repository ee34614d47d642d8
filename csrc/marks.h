// Which layer, operator and collective a launch was for, from then until its GPU record.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "format.h"
#include "graphs.h"
#include "timed_work.h"

namespace gpuprobe {

// They hold for what the calling thread launches, and nest. One with no layer keeps the outer's.
void begin_mark(Mark mark);
void end_mark();
Mark current_mark();

// Of launches inside timing windows. An old one gives way to a new one, and then has no mark.
class LaunchMarks {
 public:
  void launching(uint32_t correlation, Mark mark, const Message& message);
  // Marks the last of the operations.
  void mark(TimedOperations& timed);

 private:
  struct Entry {
    uint32_t correlation;
    uint16_t layer;
    uint8_t operator_;
    bool has_message;
  };
  static constexpr size_t kEntries = 1 << 18, kMostMessages = 1 << 15;
  std::atomic<std::atomic<Entry>*> entries_{nullptr};
  std::once_flag allocated_;
  std::mutex mutex_;
  std::unordered_map<uint32_t, Message> messages_;  // until their records come
};

// Of graph nodes, by CUPTI's ids. A replay's records carry the ids of the clones that instantiation
// made. Wherever CUPTI does otherwise, a record finds no mark.
class NodeMarks {
 public:
  explicit NodeMarks(Log& log) : log_(log) {}

  // Until a node has been marked, nobody need ask CUPTI for ids.
  bool are_in_use() const { return in_use_.load(std::memory_order_relaxed); }
  void captured(Handle graph, uint64_t node, Mark mark, const Message& message, const char* name);
  void cloned(uint64_t node, uint64_t original);
  // The clones that this thread makes between `begin_cloning` and one of the next two are its.
  void begin_cloning();
  void graph_cloned(Handle clone);
  void instantiated(Handle executable);
  void graph_destroyed(Handle graph);
  // An update keeps the nodes, and gives them another graph's work.
  void updated(Handle executable);
  // Records of its last replays may be on their way, so its nodes stay until room is needed.
  void executable_destroyed(Handle executable);

  struct Replayed {
    size_t row;
    uint64_t node;
    size_t name_hash;
  };
  void mark(const std::vector<Replayed>& kernels, TimedOperations& timed);

 private:
  struct Node {
    Mark mark;
    uint32_t name_hash;
    Message message;
  };
  struct Table {
    std::unordered_map<uint64_t, Node> nodes;
    std::unordered_map<Handle, std::vector<uint64_t>> by_owner;
    void forget(Handle owner);
  };
  struct Clone {
    uint64_t id;
    Node node;
  };
  void adopt_clones(Table& table, Handle owner);
  // These need `mutex_`. The second returns what to tell the user, if the node found no place.
  void give_up();
  const char* add(Table& table, Handle owner, uint64_t id, Node node);

  Log& log_;
  std::mutex mutex_;
  Table defined_, running_;
  std::unordered_map<std::thread::id, std::vector<Clone>> cloning_;
  std::atomic<bool> in_use_{false};
  bool given_up_ = false;
};

}  // namespace gpuprobe
