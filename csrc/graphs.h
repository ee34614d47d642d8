#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <unordered_map>

#include "kernels.h"
#include "log.h"

namespace gpuprobe {

using Handle = const void*;

enum class NodeKind { Kernel, NoKernel, HidesKernels };

// Follows each graph from capture through instantiation to its replays, by the driver's handles.
class Graphs {
 public:
  explicit Graphs(Log& log) : log_(log) {}

  void capture_began(Handle stream, int64_t time);
  // `graph` is null if the capture failed. Returns whether the stream was known to be capturing.
  bool capture_ended(Handle stream, Handle graph, int64_t time);
  // Whether a capture is open that began on this stream, or on the calling thread.
  bool captures_here(Handle stream);
  void node_created(Handle graph, NodeKind kind);
  void kernel_captured(Handle graph, const Kernel& kernel);
  void cloned(Handle clone, Handle original);
  void destroyed(Handle graph);

  void instantiated(Handle executable, Handle graph, int64_t time);
  void updated(Handle executable, Handle graph, int64_t time);
  void executable_destroyed(Handle executable, int64_t time);
  // Counts a replay. Returns what the graph holds, if all of that is known.
  std::optional<Contents> replayed(Handle executable);

  struct Tables {
    std::vector<GraphRecord> graphs;
    std::vector<CaptureRecord> captures;
  };
  Tables all();
  // Since the last call. Counts of replays that keep rising come only now and then.
  Tables take_changes(bool is_last);

 private:
  struct Definition {
    Contents captured{};
    uint32_t nodes = 0;
    uint32_t kernel_nodes = 0;
    bool hides_kernels = false;
    int64_t capture_start = 0;
    int64_t capture_end = 0;
  };

  struct OpenCapture {
    int64_t start;
    std::thread::id thread;
  };

  GraphRecord describe(Handle graph, int64_t time) const;
  void store(Handle executable, GraphRecord record);
  void retire(Handle executable, int64_t time);

  Log& log_;
  std::mutex mutex_;
  std::unordered_map<Handle, OpenCapture> open_captures_;
  std::unordered_map<Handle, Definition> definitions_;
  struct Executable {
    GraphRecord record;
    uint64_t replays_stored;
  };
  std::map<uint64_t, Executable> by_id_;
  std::unordered_map<Handle, Executable*> executables_;
  uint64_t last_id_ = 0;
  std::set<uint64_t> changed_;
  std::vector<uint64_t> replayed_;
  bool was_replayed_ = false;
  std::chrono::steady_clock::time_point replays_due_, idle_from_;
  std::deque<CaptureRecord> captures_;
  size_t new_captures_ = 0;
};

}  // namespace gpuprobe
