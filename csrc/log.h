#pragma once

#include <sys/stat.h>

#include <atomic>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

#include "disk_space.h"
#include "format.h"
#include "shared_field.h"

namespace gpuprobe {

// One process's memory-mapped file. It is valid at every instant, so nothing is done at exit.
// If the file cannot be made or cannot grow, appends are counted as lost and the process goes on.
class Log {
 public:
  Log(const std::string& folder, TimingMode timing, uint64_t size_cap);

  // Returns the stored record, whose address never changes, or null if there is no room.
  template <class Record>
  Record* append(const Record& record) {
    void* slot = reserve(Record::kType, sizeof(Record), 1).first;
    if (!slot) return nullptr;
    Record* stored = static_cast<Record*>(slot);
    *stored = record;
    publish(stored->committed, 1u);
    return stored;
  }

  // A third of the cost of `append` for each. One thread at a time.
  void append_many(OperationRecord* records, size_t count);

  uint32_t append_text(TextKind kind, std::string_view text);
  uint32_t name_id(std::string_view name) { return append_once(TextKind::Name, name); }
  void problem(std::string_view message);
  void lose(Loss why, uint64_t count = 1) { add_to(header_->losses[size_t(why)], count); }

  Header& header() { return *header_; }
  bool usable() const { return base_ != nullptr; }
  bool full() const { return full_.load(std::memory_order_relaxed); }

 private:
  bool open_file(const std::string& path);
  bool is_our_file(int fd) const;
  int extend_file(size_t offset, size_t bytes);
  // The first slot and how many follow it, which may be fewer than wanted. Null if there is none.
  std::pair<char*, size_t> reserve(RecordType type, uint32_t record_bytes, size_t wanted);
  void write_at(char* place, const void* data, size_t bytes);
  void start_block(RecordType type, uint32_t record_bytes, uint64_t exhausted);
  char* block_at(uint64_t number) const {
    return base_ + kHeaderBytes + (number - 1) * kBlockBytes;
  }
  uint32_t append_once(TextKind kind, std::string_view text);

  const DiskSpace space_;
  std::string path_;
  int fd_ = -1;
  struct stat file_identity_{};
  char* base_ = nullptr;
  size_t capacity_ = 0;
  Header unmapped_header_{};
  Header* header_ = &unmapped_header_;
  std::atomic<bool> full_{true};
  // For each type: its current block's number (from 1) << 32 | the next free slot.
  std::atomic<uint64_t> cursors_[kRecordTypes] = {};
  std::mutex growth_mutex_;

  std::atomic<uint32_t> texts_{0};
  std::atomic<uint32_t> problems_{0};
  std::mutex known_texts_mutex_;
  std::unordered_map<std::string, uint32_t> known_texts_;
  size_t known_text_bytes_ = 0;
};

}  // namespace gpuprobe
