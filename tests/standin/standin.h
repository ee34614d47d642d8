// A strict stand-in for libcupti and libcuda, built on NVIDIA's headers. It proves the recorder's
// logic, not NVIDIA's: docs/validation.md lists the beliefs that it encodes. It aborts the process
// wherever the real library is reported to crash, hang or spoil the program.
#pragma once

#include <cupti.h>

#include <atomic>
#include <cstdint>

namespace standin {

struct Operation {
  CUpti_ActivityKind kind;
  const char* name;
  uint32_t correlation;
  uint32_t stream;
  int64_t start;  // kDropped, 0 for a record with no timestamps, or a time
  int64_t end;
  uint64_t node = 0;  // in a replay
};

// What a CUgraphNode points to. It lives only as long as the callback that is given it.
struct NodeHandle {
  uint64_t id;
};
extern thread_local const NodeHandle* valid_nodes[2];
constexpr int64_t kDropped = -1;

// The test sets the time, so that recorded times can be compared exactly.
extern std::atomic<int64_t> clock_ns;
extern std::atomic<bool> flush_is_hanging;
extern std::atomic<int> disabled_by_thread;

[[noreturn]] void violation(const char* what);
bool inside_callback();
// Reaches the subscriber only if it enabled this very id.
void fire(CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data);
void run_on_gpu(const Operation& operation);
bool is_tracing();
void wait_for_gpu();
void shut_down();

}  // namespace standin
