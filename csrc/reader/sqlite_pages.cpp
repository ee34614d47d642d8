// Decodes a table of a SQLite file straight into columns (https://sqlite.org/fileformat2.html).
// libsqlite3 is several times slower at this, and a user may have neither it nor its header.
// The file is not trusted: every offset is checked before it is used.

#include <endian.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>
#include <unordered_map>
#include <vector>

// These two are mirrored in gpuprobe/readers/nsys/sqlite_pages.py.
struct File {
  int32_t descriptor;
  uint32_t page_bytes;
  uint32_t usable_bytes;
  uint32_t pages;
};

struct Field {
  int64_t* values;  // null if the field is not wanted
  int64_t if_null;
  // For a field of text or blobs: gives each distinct value a number.
  int64_t (*number_of)(const char* text, int64_t bytes);
};

namespace {

constexpr uint8_t kInteriorPage = 5, kLeafPage = 13;
constexpr uint64_t kNull = 0, kFloat = 7, kZero = 8, kOne = 9, kFirstBlob = 12;
constexpr uint32_t kLeafHeaderBytes = 8, kInteriorHeaderBytes = 12, kFewestCellBytes = 5;

struct Damage {
  const char* cause;
};

void require(bool holds, const char* cause) {
  if (__builtin_expect(!holds, 0)) throw Damage{cause};
}

class Bytes {
 public:
  Bytes(const uint8_t* first, uint64_t size) : at_(first), end_(first + size) {}

  uint64_t left() const { return end_ - at_; }

  const uint8_t* take(uint64_t size) {
    require(size <= left(), "a record is longer than its page");
    at_ += size;
    return at_ - size;
  }

  uint64_t big_endian(uint64_t size) {
    uint64_t value = 0;
    if (left() >= sizeof(value)) {
      memcpy(&value, take(size), sizeof(value));
      return be64toh(value) >> (64 - 8 * size);
    }
    const uint8_t* bytes = take(size);
    for (uint64_t i = 0; i < size; ++i) value = value << 8 | bytes[i];
    return value;
  }

  uint64_t varint() {
    if (__builtin_expect(at_ < end_ && *at_ < 0x80, 1)) return *at_++;
    uint64_t value = 0;
    for (int i = 0; i < 8; ++i) {
      const uint8_t byte = *take(1);
      value = value << 7 | (byte & 0x7f);
      if (byte < 0x80) return value;
    }
    return value << 8 | *take(1);
  }

 private:
  const uint8_t *at_, *end_;
};

Bytes read_page(const File& file, uint32_t number, std::vector<uint8_t>& buffer, uint32_t size) {
  // The first page is the schema's.
  require(number > 1 && number <= file.pages, "a page lies outside the file");
  buffer.resize(size);
  const off_t offset = off_t{number - 1} * file.page_bytes;
  require(pread(file.descriptor, buffer.data(), size, offset) == size, "a page cannot be read");
  return {buffer.data(), size};
}

struct PageHeader {
  uint8_t type;
  uint32_t cells;

  explicit PageHeader(Bytes& page) {
    const uint8_t* bytes = page.take(kLeafHeaderBytes);
    type = bytes[0];
    cells = bytes[3] << 8 | bytes[4];
    require(type == kLeafPage || type == kInteriorPage, "a page is not a table's");
  }
};

Bytes next_cell(Bytes& pointers, const std::vector<uint8_t>& page) {
  Bytes cell(page.data(), page.size());
  cell.take(pointers.big_endian(2));
  return cell;
}

uint64_t size_of(uint64_t type) {
  static constexpr uint8_t kSizes[kFirstBlob] = {0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0};
  return type < kFirstBlob ? kSizes[type] : (type - kFirstBlob) / 2;
}

int64_t integer(uint64_t type, Bytes& body) {
  if (type == kZero || type == kOne) return type == kOne;
  require(type <= kFloat, "a number is stored as text");
  const uint64_t size = size_of(type), bits = body.big_endian(size), unused = 64 - 8 * size;
  if (type != kFloat) return static_cast<int64_t>(bits << unused) >> unused;
  double value;
  memcpy(&value, &bits, sizeof(value));
  require(std::fabs(value) < 0x1p63, "a number is out of range");
  return static_cast<int64_t>(value);
}

class RowDecoder {
 public:
  RowDecoder(const File& file, const Field* fields, uint32_t count)
      : file_(file), fields_(fields), count_(count), numbers_(count) {}

  void decode(Bytes cell, int64_t row) {
    Bytes body = payload(cell), types = body;
    const uint64_t header_bytes = types.varint(), used = body.left() - types.left();
    types = Bytes(body.take(header_bytes), header_bytes);
    types.take(used);
    for (uint32_t i = 0; i < count_; ++i) {
      // A row that is older than a column ends before it.
      const uint64_t type = types.left() ? types.varint() : kNull;
      const Field& field = fields_[i];
      if (!field.values) {
        body.take(size_of(type));
      } else if (type == kNull) {
        field.values[row] = field.if_null;
      } else if (field.number_of) {
        field.values[row] = number_of_text(i, type, body);
      } else {
        field.values[row] = integer(type, body);
      }
    }
  }

 private:
  Bytes payload(Bytes cell) {
    const uint64_t size = cell.varint(), usable = file_.usable_bytes, most_local = usable - 35;
    cell.varint();  // the row id
    if (size <= most_local) return {cell.take(size), size};

    // Long rows share no page, so together they cannot be longer than the file.
    require(size <= spare_bytes_, "a record is longer than the file");
    spare_bytes_ -= size;
    const uint64_t least_local = (usable - 12) * 32 / 255 - 23;
    uint64_t local = least_local + (size - least_local) % (usable - 4);
    if (local > most_local) local = least_local;
    const uint8_t* part = cell.take(local);
    whole_.assign(part, part + local);
    for (uint32_t next = cell.big_endian(4); whole_.size() < size;) {
      Bytes page = read_page(file_, next, overflow_, usable);
      next = page.big_endian(4);
      const uint64_t length = std::min(page.left(), size - whole_.size());
      part = page.take(length);
      whole_.insert(whole_.end(), part, part + length);
    }
    return {whole_.data(), size};
  }

  int64_t number_of_text(uint32_t field, uint64_t type, Bytes& body) {
    require(type >= kFirstBlob, "a name is stored as a number");
    text_.assign(reinterpret_cast<const char*>(body.take(size_of(type))), size_of(type));
    auto [entry, is_new] = numbers_[field].try_emplace(text_);
    if (is_new) entry->second = fields_[field].number_of(text_.data(), text_.size());
    return entry->second;
  }

  const File& file_;
  const Field* fields_;
  uint32_t count_;
  uint64_t spare_bytes_ = uint64_t{file_.pages} * file_.page_bytes;
  std::vector<std::unordered_map<std::string, int64_t>> numbers_;
  std::vector<uint8_t> whole_, overflow_;
  std::string text_;
};

template <class Work>
const char* cause_of_failure(Work work) {
  try {
    work();
    return nullptr;
  } catch (const Damage& damage) {
    return damage.cause;
  } catch (const std::exception&) {
    return "a record does not fit in memory";
  }
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

// Both return null, or why the table cannot be read.

// `leaves` and `rows` have room for every page of the file. They are filled in the table's order.
EXPORT const char* gpuprobe_list_leaves(const File* file, uint32_t root, uint32_t* leaves,
                                        uint32_t* rows, uint32_t* count) {
  return cause_of_failure([&] {
    std::vector<bool> seen(file->pages + size_t{1});
    std::vector<uint32_t> pending{root}, children;
    std::vector<uint8_t> buffer;
    for (*count = 0; !pending.empty();) {
      const uint32_t number = pending.back();
      pending.pop_back();
      Bytes page = read_page(*file, number, buffer, kLeafHeaderBytes);
      require(!seen[number], "a page is used twice");
      seen[number] = true;
      const PageHeader header(page);
      require(header.cells <= file->usable_bytes / kFewestCellBytes, "a page has too many rows");
      if (header.type == kLeafPage) {
        leaves[*count] = number;
        rows[(*count)++] = header.cells;
        continue;
      }
      page = read_page(*file, number, buffer, file->usable_bytes);
      page.take(kInteriorHeaderBytes - 4);
      pending.push_back(page.big_endian(4));
      children.resize(header.cells);
      for (uint32_t& child : children) child = next_cell(page, buffer).big_endian(4);
      pending.insert(pending.end(), children.rbegin(), children.rend());
    }
  });
}

// Writes the rows of `count` leaves into each wanted field, from `row` on.
EXPORT const char* gpuprobe_decode_leaves(const File* file, const uint32_t* leaves,
                                          const uint32_t* rows, uint32_t count, const Field* fields,
                                          uint32_t field_count, int64_t row) {
  return cause_of_failure([&] {
    RowDecoder decoder(*file, fields, field_count);
    std::vector<uint8_t> buffer;
    for (uint32_t leaf = 0; leaf < count; ++leaf) {
      Bytes page = read_page(*file, leaves[leaf], buffer, file->usable_bytes);
      const PageHeader header(page);
      require(header.cells == rows[leaf], "the file changed while it was being read");
      for (uint32_t i = 0; i < header.cells; ++i) decoder.decode(next_cell(page, buffer), row++);
    }
  });
}
