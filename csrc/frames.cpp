#include "frames.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <stdexcept>
#include <string_view>

namespace gpuprobe {
namespace {

constexpr int kQuickestLevel = 1;

constexpr auto kCrcTable = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
    table[byte] = crc;
  }
  return table;
}();

uint32_t crc32(std::string_view bytes) {
  uint32_t crc = ~0u;
  for (const unsigned char byte : bytes) crc = crc >> 8 ^ kCrcTable[(crc ^ byte) & 0xFF];
  return ~crc;
}

using Compress = int (*)(char*, unsigned long*, const char*, unsigned long, int);
using Uncompress = int (*)(char*, unsigned long*, const char*, unsigned long);

// Loaded by name, so that building needs no headers and a container without it is still recorded.
template <class Function>
Function from_zlib(const char* name) {
  static std::atomic<Function> found{nullptr};
  static std::atomic<bool> sought{false};
  if (!sought) {
    void* library = dlopen("libz.so.1", RTLD_NOW | RTLD_LOCAL);
    found = reinterpret_cast<Function>(library ? dlsym(library, name) : nullptr);
    sought = true;
  }
  return found;
}

template <class Value>
std::string_view bytes_of(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

}  // namespace

// The first record as it is. Then each word's difference from the record before, with its sign in
// the lowest bit, a byte position at a time. A mask for each word leaves out those that are all 0.
void Frame::add_table(Section section, const void* records, size_t count, size_t record_bytes) {
  if (!count) return;
  const char* data = static_cast<const char*>(records);
  std::string bytes(data, record_bytes);
  bytes.append(record_bytes / 8, '\0');
  std::vector<uint64_t> differences(count - 1);
  for (size_t word = 0; word < record_bytes / 8; ++word) {
    uint64_t before, value, used_bits = 0;
    memcpy(&before, data + 8 * word, 8);
    for (size_t row = 1; row < count; ++row, before = value) {
      memcpy(&value, data + row * record_bytes + 8 * word, 8);
      const uint64_t difference = value - before;
      used_bits |= differences[row - 1] = difference << 1 ^ -(difference >> 63);
    }
    for (unsigned position = 0; position < 8; ++position) {
      if (!(used_bits >> 8 * position & 0xFF)) continue;
      bytes[record_bytes + word] |= char(1 << position);
      bytes.append(count - 1, '\0');
      char* plane = bytes.data() + bytes.size() - (count - 1);
      for (const uint64_t difference : differences) *plane++ = char(difference >> 8 * position);
    }
  }
  add_section(section, count, bytes);
}

Frame& Frame::add(Section section, const Texts& texts) {
  std::string bytes;
  for (const auto& [id, text] : texts) {
    bytes.append(bytes_of(id)).append(bytes_of(uint32_t(text.size()))).append(text);
  }
  if (!texts.empty()) add_section(section, texts.size(), bytes);
  return *this;
}

void Frame::add_section(Section section, size_t count, const std::string& bytes) {
  const SectionHeader header{section, uint32_t(count), uint32_t(bytes.size())};
  content_.append(bytes_of(header)).append(bytes);
}

Frame& Frame::covering(int64_t first_step, int64_t end_step, int64_t start, int64_t end,
                       int64_t longest_duration) {
  header_.first_step = first_step;
  header_.end_step = end_step;
  header_.start = start;
  header_.end = end;
  header_.longest_duration = longest_duration;
  return *this;
}

std::string Frame::compressed() const {
  const auto compress = from_zlib<Compress>("compress2");
  std::string packed(content_.size(), '\0');
  unsigned long bytes = packed.size();
  if (!compress || compress(packed.data(), &bytes, content_.data(), bytes, kQuickestLevel) != 0) {
    return plain();
  }
  packed.resize(bytes);
  return finish(packed, true);
}

std::string Frame::finish(const std::string& stored, bool is_compressed) const {
  FrameHeader header = header_;
  memcpy(header.magic, kFrameMagic, sizeof(kFrameMagic));
  header.compressed = is_compressed;
  header.stored_bytes = stored.size();
  header.plain_bytes = content_.size();
  header.content_crc = crc32(stored);
  header.header_crc = crc32(bytes_of(header).substr(0, offsetof(FrameHeader, header_crc)));
  return std::string(bytes_of(header)) + stored;
}

UnpackedFrame::UnpackedFrame(const std::string& frame) {
  FrameHeader header;
  memcpy(&header, frame.data(), sizeof(header));
  const char* stored = frame.data() + sizeof(header);
  if (!header.compressed) {
    content_.assign(stored, header.stored_bytes);
    return;
  }
  content_.resize(header.plain_bytes);
  unsigned long bytes = content_.size();
  const auto uncompress = from_zlib<Uncompress>("uncompress");
  if (!uncompress || uncompress(content_.data(), &bytes, stored, header.stored_bytes) != 0) {
    throw std::runtime_error("zlib failed");
  }
}

std::pair<size_t, const char*> UnpackedFrame::find(Section section) const {
  for (size_t offset = 0; offset < content_.size();) {
    SectionHeader header;
    memcpy(&header, content_.data() + offset, sizeof(header));
    offset += sizeof(header);
    if (header.section == section) return {header.count, content_.data() + offset};
    offset += header.bytes;
  }
  return {0, nullptr};
}

void UnpackedFrame::unpack_table(const char* bytes, void* records, size_t count,
                                 size_t record_bytes) {
  char* data = static_cast<char*>(records);
  memcpy(data, bytes, record_bytes);
  const char *masks = bytes + record_bytes, *plane = masks + record_bytes / 8;
  std::vector<uint64_t> differences;
  for (size_t word = 0; word < record_bytes / 8; ++word) {
    differences.assign(count - 1, 0);
    for (unsigned position = 0; position < 8; ++position) {
      if (!(masks[word] >> position & 1)) continue;
      for (uint64_t& difference : differences) {
        difference |= uint64_t(uint8_t(*plane++)) << 8 * position;
      }
    }
    uint64_t value;
    memcpy(&value, data + 8 * word, 8);
    for (size_t row = 1; row < count; ++row) {
      value += differences[row - 1] >> 1 ^ -(differences[row - 1] & 1);
      memcpy(data + row * record_bytes + 8 * word, &value, 8);
    }
  }
}

}  // namespace gpuprobe
