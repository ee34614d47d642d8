#include "kernels.h"

#include <cstring>

#include "shared_field.h"

namespace gpuprobe {
namespace {

struct Pattern {
  const char* text;
  Collective collective;
  bool nccl;
};

// setup.py writes this from gpuprobe/model/kernels/collectives.py.
constexpr Pattern kPatterns[] = {
#include "collective_patterns.inc"
};

KernelClass match(const char* name) {
  for (const Pattern& pattern : kPatterns) {
    if (strstr(name, pattern.text)) return {pattern.collective, pattern.nccl};
  }
  return {Collective::None, false};
}

}  // namespace

KernelClass KernelClassifier::classify(const void* function, const char* name) {
  if (!name || !*name) return {Collective::Unnamed, false};
  const auto handle = reinterpret_cast<uint64_t>(function);
  if (!handle || handle >> 48) return match(name);

  // Two kernels that evicted each other would pay for matching their names at every launch.
  std::atomic<uint64_t>* entry = &cache_[handle * 0x9E3779B97F4A7C15 >> (64 - kCacheBits)];
  for (unsigned probe = 1;; ++probe, ++entry) {
    const uint64_t cached = entry->load(std::memory_order_relaxed);
    if (cached >> 16 == handle) return {Collective(cached & 0xFF), (cached & 0x100) != 0};
    if (!cached || probe == kProbes) break;
  }

  const KernelClass found = match(name);
  entry->store(handle << 16 | uint64_t(found.nccl) << 8 | uint64_t(found.collective),
               std::memory_order_relaxed);
  cache_used_ = true;
  return found;
}

void KernelClassifier::forget() {
  if (!cache_used_.exchange(false)) return;
  for (auto& entry : cache_) entry.store(0, std::memory_order_relaxed);
}

void add_kernel(Contents& contents, const Kernel& kernel) {
  static_assert(offsetof(Contents, named_kernels) == 4 && offsetof(Contents, collectives) == 8 &&
                offsetof(Contents, allreduces) == 16 && alignof(Contents) == 8);
  add_to_pair(contents.kernels, kernel.collective != Collective::Unnamed);
  if (kernel.collective == Collective::Unnamed || kernel.collective == Collective::None) return;
  add_to_pair(contents.collectives, kernel.collective == Collective::Ambiguous);
  if (kernel.collective != Collective::AllReduce) return;
  add_to_pair(contents.allreduces, kernel.allreduce_bytes >= 0);
  if (kernel.allreduce_bytes > 0) add_to(contents.allreduce_bytes, kernel.allreduce_bytes);
}

Contents contents_of(const Kernel& kernel) {
  Contents contents{};
  contents.kernels = 1;
  contents.named_kernels = kernel.collective != Collective::Unnamed;
  contents.collectives = contents.named_kernels && kernel.collective != Collective::None;
  contents.ambiguous_collectives = kernel.collective == Collective::Ambiguous;
  contents.allreduces = kernel.collective == Collective::AllReduce;
  contents.sized_allreduces = contents.allreduces && kernel.allreduce_bytes >= 0;
  contents.allreduce_bytes = contents.sized_allreduces ? kernel.allreduce_bytes : 0;
  return contents;
}

void sum_into(Contents& total, const Contents& more) {
  total.kernels += more.kernels;
  total.named_kernels += more.named_kernels;
  total.collectives += more.collectives;
  total.ambiguous_collectives += more.ambiguous_collectives;
  total.allreduces += more.allreduces;
  total.sized_allreduces += more.sized_allreduces;
  total.allreduce_bytes += more.allreduce_bytes;
}

}  // namespace gpuprobe
