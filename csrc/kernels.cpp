#include "kernels.h"

#include <algorithm>
#include <cstring>
#include <iterator>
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

constexpr uint16_t kNoPattern = std::size(kPatterns);

bool is_of_identifier(char c) { return c == '_' || (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9'); }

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

uint16_t match(const char* name) {
  char lower[kNameLimit + 1];
  const size_t length = strnlen(name, kNameLimit);
  std::transform(name, name + length, lower,
                 [](char c) { return c >= 'A' && c <= 'Z' ? char(c - 'A' + 'a') : c; });
  lower[length] = 0;
  for (uint16_t number = 0; number < kNoPattern; ++number) {
    const auto& words = kPatterns[number].words;
    if (holds(lower, words[0]) && holds(lower, words[1]) && holds(lower, words[2])) return number;
  }
  return kNoPattern;
}

KernelClass class_of(uint16_t number) {
  if (number == kNoPattern) return {Collective::None, false, 0, Part::Unlisted};
  KernelClass found = kPatterns[number].found;
  if (found.part == Part::Fused) found.collective = Collective::None;
  return found;
}

// What this thread launched last. gpuprobe/model/kernels/columns.py decides the same for a trace.
struct Sequence {
  bool is_open;      // the last kernel was a collective's, by its name alone
  KernelClass last;  // a helper only if the collective has nothing else so far
  bool has_call;
  uint32_t call;  // the last that was counted
};
thread_local Sequence sequence;

Collective settled(KernelClass found, Collective stated) {
  if (found.part == Part::Unlisted || found.part == Part::Helper) return stated;
  for (const auto& [whole, piece] : kPieces) {
    if (Collective(whole) == stated && Collective(piece) == found.collective) return stated;
  }
  return found.collective == Collective::Ambiguous ? stated : found.collective;
}

}  // namespace

Kernel next_kernel(KernelClass found, Collective stated, uint32_t call) {
  Sequence& own = sequence;
  const bool was_open = std::exchange(own.is_open, false);
  if (stated != Collective::None) {
    const Collective kind = settled(found, stated);
    if (kind == Collective::None || (own.has_call && own.call == call)) return {Collective::None};
    own.has_call = true;
    own.call = call;
    return {kind, true};
  }
  if (found.part >= Part::Fused) return {found.collective};

  const KernelClass last = own.last;
  const bool is_next = was_open && last.backend == found.backend;
  own.is_open = true;
  if (is_next && found.part == Part::Helper) return {Collective::None};
  own.last = found;
  if (is_next && last.part == Part::Helper) return {found.collective, false};
  const bool is_later = found.part == Part::Ring ? last.part == Part::Ring : found.part > last.part;
  if (is_next && is_later && last.collective == found.collective) return {Collective::None};
  return {found.collective, true};
}

void end_kernel_sequence() { sequence.is_open = false; }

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
