// What is known of a kernel when it is launched.
#pragma once

#include <atomic>

#include "format.h"

namespace gpuprobe {

struct KernelClass {
  Collective collective;
  bool nccl;
};

struct Kernel {
  Collective collective = Collective::Unnamed;
  int64_t allreduce_bytes = -1;
  uint32_t communicator = 0;
};

// Classifies by name, and remembers the answer by function handle: launches take no lock.
class KernelClassifier {
 public:
  KernelClass classify(const void* function, const char* name);
  // The handles of an unloaded module may be given to other kernels.
  void forget();

 private:
  static constexpr unsigned kCacheBits = 14;
  static constexpr unsigned kProbes = 8;
  // Each entry is handle << 16 | nccl << 8 | collective.
  std::atomic<uint64_t> cache_[(1 << kCacheBits) + kProbes] = {};
  std::atomic<bool> cache_used_{false};
};

// Any number of threads may do this at once.
void add_kernel(Contents& contents, const Kernel& kernel);
Contents contents_of(const Kernel& kernel);
void sum_into(Contents& total, const Contents& more);

}  // namespace gpuprobe
