#pragma once

#include <mutex>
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
  // Counts a replay. Returns null for a graph whose instantiation was not seen.
  const GraphRecord* replayed(Handle executable);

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
  std::unordered_map<Handle, GraphRecord*> executables_;
  uint32_t last_id_ = 0;
};

}  // namespace gpuprobe
