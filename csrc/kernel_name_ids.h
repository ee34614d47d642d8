#pragma once

#include <string_view>

#include "timed_work.h"

namespace gpuprobe {

// The id of each kernel record's name. Records of one kernel share the pointer to it, but
// nothing promises that a pointer keeps its meaning, so its text is checked once in each buffer.
class KernelNameIds {
 public:
  void next_buffer() { buffer_ += 1; }

  struct Name {
    uint32_t id;
    size_t hash;
  };

  Name find(TimedWork& work, const char* name) {
    if (!name) return {};
    Entry& entry = entry_for(name);
    if (entry.pointer == name && entry.checked_in == buffer_) return {entry.id, entry.hash};
    const size_t hash = std::hash<std::string_view>()(name);
    const bool known = entry.pointer == name && entry.hash == hash;
    entry = {name, hash, buffer_, known ? entry.id : work.name_id(name)};
    return {entry.id, hash};
  }

 private:
  struct Entry {
    const char* pointer;
    size_t hash;
    uint32_t checked_in;
    uint32_t id;
  };
  static constexpr unsigned kBits = 12;
  static constexpr unsigned kProbes = 4;

  Entry& entry_for(const char* name) {
    Entry* entry = &entries_[reinterpret_cast<uint64_t>(name) * 0x9E3779B97F4A7C15 >> (64 - kBits)];
    for (unsigned probe = 1; probe < kProbes && entry->pointer && entry->pointer != name; ++probe) {
      ++entry;
    }
    return *entry;
  }

  Entry entries_[(1 << kBits) + kProbes] = {};
  uint32_t buffer_ = 0;
};

}  // namespace gpuprobe
