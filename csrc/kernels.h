// What is known of a kernel when it is launched.
#pragma once

#include <atomic>

#include "format.h"

namespace gpuprobe {

// As in gpuprobe/model/kernels/collectives.py.
enum class Part : uint8_t {
  Helper,
  First,
  Second,
  Main,
  Ring,
  Dispatch,
  Combine,
  Fused,
  Local,
  Unlisted
};

struct alignas(4) KernelClass {
  Collective collective;
  bool nccl;
  uint8_t backend;
  Part part;
};

struct Kernel {
  // Of the kernels of one collective, only one has its kind, and only one begins it.
  Collective collective = Collective::Unnamed;
  bool begins = false;
  int64_t allreduce_bytes = -1;
  uint32_t communicator = 0;
};

// For the next launch. `stated` and `call` are those of the collective call that
// it is inside, if any.
Kernel next_kernel(KernelClass found, Collective stated = Collective::None, uint32_t call = 0);
// At a step or a graph, which no collective spans.
void end_kernel_sequence();

// Classifies by name, and remembers the answer by function handle: launches take no lock.
class KernelClassifier {
 public:
  KernelClass classify(const void* function, const char* name);
  // The handles of an unloaded module may be given to other kernels.
  void forget();

 private:
  static constexpr unsigned kCacheBits = 14;
  static constexpr unsigned kProbes = 8;
  // Each entry is handle << 16 | the number of its name's pattern.
  std::atomic<uint64_t> cache_[(1 << kCacheBits) + kProbes] = {};
  std::atomic<bool> cache_used_{false};
};

// Any number of threads may do this at once.
void add_kernel(Contents& contents, const Kernel& kernel);
Contents contents_of(const Kernel& kernel);
void sum_into(Contents& total, const Contents& more);

}  // namespace gpuprobe
