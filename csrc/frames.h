// Packs records and texts into frames: compressed, checksummed, and each readable by itself.
#pragma once

#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "format.h"

namespace gpuprobe {

using Texts = std::map<uint32_t, std::string>;

class Frame {
 public:
  explicit Frame(FrameType type) { header_.type = type; }

  template <class Record>
  Frame& add(Section section, const std::vector<Record>& records) {
    static_assert(sizeof(Record) % 8 == 0);
    add_table(section, records.data(), records.size(), sizeof(Record));
    return *this;
  }
  Frame& add(Section section, const Texts& texts);
  Frame& covering(int64_t first_step, int64_t end_step, int64_t start, int64_t end,
                  int64_t longest_duration = 0);

  std::string compressed() const;
  // For the program's own threads, which must not wait for zlib to load.
  std::string plain() const { return finish(content_, false); }

 private:
  void add_table(Section section, const void* records, size_t count, size_t record_bytes);
  void add_section(Section section, size_t count, const std::string& bytes);
  std::string finish(const std::string& stored, bool is_compressed) const;

  FrameHeader header_{};
  std::string content_;
};

// Gives back the tables of a frame that this process has made.
class UnpackedFrame {
 public:
  explicit UnpackedFrame(const std::string& frame);

  template <class Record>
  std::vector<Record> table(Section section) const {
    const auto [count, bytes] = find(section);
    std::vector<Record> records(count);
    if (count) unpack_table(bytes, records.data(), count, sizeof(Record));
    return records;
  }

 private:
  std::pair<size_t, const char*> find(Section section) const;
  static void unpack_table(const char* bytes, void* records, size_t count, size_t record_bytes);

  std::string content_;
};

// For what is overwritten in place. Every changed bit changes it, and zeros do not pass.
template <class Record>
uint64_t checksum_of(const Record& record) {
  static_assert(offsetof(Record, checksum) + 8 == sizeof(Record));
  uint64_t sum = 1;
  for (size_t index = 0; index < sizeof(Record) / 8 - 1; ++index) {
    uint64_t word;
    memcpy(&word, reinterpret_cast<const char*>(&record) + 8 * index, 8);
    sum += (word ^ word >> 32) * ((2 * index + 1) * 0x9E3779B97F4A7C15);
  }
  return sum;
}

}  // namespace gpuprobe
