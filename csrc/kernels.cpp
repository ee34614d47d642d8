#include "kernels.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "shared_field.h"

namespace gpuprobe {
namespace {

struct Pattern {
  const char* words[3];
  KernelClass found;
};

// setup.py writes kPatterns, kPieces and kNameLimit from gpuprobe/model/kernels/collectives.py.
#include "collective_patterns.inc"

bool is_of_identifier(char c) {
  return c == '_' || (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9');
}

bool holds(const char* name, const char* word) {
  if (!word) return true;
  if (*word != '=') return strstr(name, word);
  const size_t length = strlen(++word);
  const bool is_mangled = name[0] == '_' && name[1] == 'z';
  for (const char* at = name; (at = strstr(at, word)); ++at) {
    if (is_mangled) {
      size_t rest = length;
      for (const char* digit = at; rest && digit > name && *--digit == char('0' + rest % 10);) {
        rest /= 10;
      }
      if (!rest) return true;
    } else if ((at == name || !is_of_identifier(at[-1])) && !is_of_identifier(at[length])) {
      return true;
    }
  }
  return false;
}

// Out of line, so that a launch that finds its kernel in the cache has no such buffer.
[[gnu::noinline]] uint16_t match(const char* name) {
  char lower[kNameLimit + 1];
  const size_t length = strnlen(name, kNameLimit);
  std::transform(name, name + length, lower,
                 [](char c) { return c >= 'A' && c <= 'Z' ? char(c - 'A' + 'a') : c; });
  lower[length] = 0;
  // The last pattern has no words, and matches any name.
  for (uint16_t number = 0;; ++number) {
    const auto& words = kPatterns[number].words;
    if (holds(lower, words[0]) && holds(lower, words[1]) && holds(lower, words[2])) return number;
  }
}

KernelClass class_of(uint16_t number) { return kPatterns[number].found; }

// The last kernel, if its name alone made it a collective's. It is a helper only if the collective
// has nothing else so far. One thread launches a worker's kernels, and a thread_local costs more.
constexpr KernelClass kNoCollective{Collective::None, false, 0, Part::Unlisted};
std::atomic<KernelClass> last_kernel{kNoCollective};
// The low-latency kernel that ran last, unless that was the second half of a call.
std::atomic<Part> first_half{Part::Unlisted};
thread_local int64_t counted_call = -1;

void forget_last_kernel() {
  if (last_kernel.load(std::memory_order_relaxed).collective == Collective::None) return;
  last_kernel.store(kNoCollective, std::memory_order_relaxed);
}

Collective settled(KernelClass found, Collective stated) {
  if (found.part == Part::Unlisted || found.part == Part::Helper) return stated;
  for (const auto& [whole, piece] : kPieces) {
    if (Collective(whole) == stated && Collective(piece) == found.collective) return stated;
  }
  return found.collective == Collective::Ambiguous ? stated : found.collective;
}

}  // namespace

// gpuprobe/model/kernels/columns.py decides the same for a trace.
Kernel next_kernel(KernelClass found, Collective stated, uint32_t call) {
  if (stated != Collective::None) {
    forget_last_kernel();
    const Collective kind = settled(found, stated);
    if (kind == Collective::None || std::exchange(counted_call, call) == call) {
      return {Collective::None};
    }
    return {kind, true};
  }
  if (found.part >= Part::Fused) {
    forget_last_kernel();
    return {found.collective};
  }

  if (found.part >= Part::Dispatch) {
    const bool is_second = first_half.load(std::memory_order_relaxed) == found.part;
    first_half.store(is_second ? Part::Unlisted : found.part, std::memory_order_relaxed);
    found.part = Part::Main;
    if (is_second) {
      last_kernel.store(found, std::memory_order_relaxed);
      return {Collective::None};
    }
  }

  const KernelClass last = last_kernel.load(std::memory_order_relaxed);
  const bool is_next = last.collective != Collective::None && last.backend == found.backend;
  if (is_next && found.part == Part::Helper) return {Collective::None};
  last_kernel.store(found, std::memory_order_relaxed);
  if (is_next && last.part == Part::Helper) return {found.collective, false};
  const bool is_later = found.part == Part::Ring ? last.part == Part::Ring : found.part > last.part;
  if (is_next && is_later && last.collective == found.collective) return {Collective::None};
  return {found.collective, true};
}

void end_kernel_sequence() {
  forget_last_kernel();
  first_half.store(Part::Unlisted, std::memory_order_relaxed);
}

KernelClass KernelClassifier::classify(const void* function, const char* name) {
  if (!name || !*name) return {Collective::Unnamed, false, 0, Part::Unlisted};
  const auto handle = reinterpret_cast<uint64_t>(function);
  if (!handle || handle >> 48) return class_of(match(name));

  // Two kernels that evicted each other would pay for matching their names at every launch.
  std::atomic<uint64_t>* entry = &cache_[handle * 0x9E3779B97F4A7C15 >> (64 - kCacheBits)];
  for (unsigned probe = 1;; ++probe, ++entry) {
    const uint64_t cached = entry->load(std::memory_order_relaxed);
    if (cached >> 16 == handle) return class_of(uint16_t(cached));
    if (!cached || probe == kProbes) break;
  }

  const uint16_t number = match(name);
  entry->store(handle << 16 | number, std::memory_order_relaxed);
  cache_used_ = true;
  return class_of(number);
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
  if (kernel.begins) {
    add_to_pair(contents.collectives, kernel.collective == Collective::Ambiguous);
  } else {
    add_to(contents.ambiguous_collectives, kernel.collective == Collective::Ambiguous);
  }
  if (kernel.collective != Collective::AllReduce) return;
  add_to_pair(contents.allreduces, kernel.allreduce_bytes >= 0);
  if (kernel.allreduce_bytes > 0) add_to(contents.allreduce_bytes, kernel.allreduce_bytes);
}

Contents contents_of(const Kernel& kernel) {
  Contents contents{};
  contents.kernels = 1;
  contents.named_kernels = kernel.collective != Collective::Unnamed;
  contents.collectives = kernel.begins;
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
