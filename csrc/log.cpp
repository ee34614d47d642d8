#include "log.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "clock.h"

namespace gpuprobe {
namespace {

constexpr size_t kMaxFileBytes = size_t(4) << 30;
constexpr size_t kMinMappingBytes = size_t(1) << 20;
// Range names may hold a step number, so remembering them all would grow without bound.
constexpr size_t kMaxKnownTextBytes = 4 << 20;
constexpr size_t kBytesAroundKnownText = 96;
constexpr uint32_t kMaxProblems = 64;

}  // namespace

Log::Log(const std::string& folder, TimingMode timing, uint64_t size_cap)
    : space_(folder, size_cap) {
  if (folder.empty()) return;
  Header& initial = unmapped_header_;
  initial.version = kFormatVersion;
  initial.header_bytes = kHeaderBytes;
  initial.block_bytes = kBlockBytes;
  initial.pid = getpid();
  initial.device = -1;
  initial.timing = timing;
  gethostname(initial.host, sizeof(initial.host) - 1);

  // The time keeps a reused pid apart.
  const std::string path =
      folder + "/" + std::to_string(getpid()) + "-" + std::to_string(realtime_ns()) + ".gprec";
  if (!open_file(path)) {
    // An empty file, if one could be made, stays: it tells the reader that a process is missing.
    fprintf(stderr, "gpuprobe: process %d is not recorded: cannot write %s: %s\n", getpid(),
            path.c_str(),
            initial.stop == Stop::SizeCap ? "--max-size was reached" : strerror(errno));
    return;
  }
  header_ = reinterpret_cast<Header*>(base_);
  *header_ = initial;
  std::atomic_signal_fence(std::memory_order_release);
  memcpy(header_->magic, kMagic, sizeof(kMagic));
  full_ = false;
}

bool Log::open_file(const std::string& path) {
  path_ = path;
  capacity_ = kMaxFileBytes;
  fd_ = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (fd_ < 0 || fstat(fd_, &file_identity_) != 0) return false;
  int error = extend_file(0, kHeaderBytes);
  // Map the largest size now, so that records never move. Only the part on disk is touched.
  while (!error && !base_) {
    void* mapped = mmap(nullptr, capacity_, PROT_READ | PROT_WRITE, MAP_SHARED, fd_, 0);
    if (mapped != MAP_FAILED) {
      base_ = static_cast<char*>(mapped);
      madvise(base_, capacity_, MADV_DONTFORK);
    } else if ((capacity_ /= 8) < kMinMappingBytes) {
      error = errno;
    }
  }
  if (error) close(fd_);
  errno = error;
  return !error;
}

bool Log::is_our_file(int fd) const {
  struct stat found{};
  return fstat(fd, &found) == 0 && found.st_dev == file_identity_.st_dev &&
         found.st_ino == file_identity_.st_ino;
}

// Space is reserved before it is touched: on a full disk a sparse mapping raises SIGBUS.
int Log::extend_file(size_t offset, size_t bytes) {
  const auto refuse = [&](Stop why, int error) {
    publish(header_->stop, why);
    return error;
  };
  if (offset + bytes > capacity_) return refuse(Stop::FileLimit, EFBIG);
  // A program may close our descriptor, and reuse its number for a file of its own.
  if (!is_our_file(fd_)) fd_ = open(path_.c_str(), O_RDWR | O_CLOEXEC);
  if (!is_our_file(fd_)) return refuse(Stop::WriteFailed, EBADF);
  if (const Stop why = space_.claim(fd_, offset, bytes); why != Stop::NotStopped) {
    return refuse(why, why == Stop::DiskFull ? ENOSPC : EFBIG);
  }
  int error;
  do {
    error = posix_fallocate(fd_, offset, bytes);
  } while (error == EINTR);
  if (!error) return 0;
  return refuse(error == ENOSPC || error == EDQUOT ? Stop::DiskFull : Stop::WriteFailed, error);
}

std::pair<char*, size_t> Log::reserve(RecordType type, uint32_t record_bytes, size_t wanted) {
  const uint32_t slots = (kBlockBytes - sizeof(BlockHeader)) / record_bytes;
  while (!full()) {
    const uint64_t cursor = cursors_[size_t(type)].fetch_add(wanted, std::memory_order_acq_rel);
    const uint64_t block = cursor >> 32;
    const uint32_t slot = uint32_t(cursor);
    if (block && slot < slots) {
      return {block_at(block) + sizeof(BlockHeader) + slot * record_bytes,
              std::min<size_t>(wanted, slots - slot)};
    }
    start_block(type, record_bytes, block);
  }
  lose(Loss::LogFull, wanted);
  return {nullptr, 0};
}

void Log::append_many(OperationRecord* records, size_t count) {
  while (count) {
    const auto [place, taken] = reserve(OperationRecord::kType, sizeof(*records), count);
    if (!place) return;
    // Twice, so that no record is marked as committed before it is whole.
    write_at(place, records, taken * sizeof(*records));
    for (size_t i = 0; i < taken; ++i) records[i].committed = 1;
    write_at(place, records, taken * sizeof(*records));
    records += taken;
    count -= taken;
  }
}

// Through the descriptor where that is safe, since the mapping takes a fault for every page.
void Log::write_at(char* place, const void* data, size_t bytes) {
  std::lock_guard lock(growth_mutex_);
  const size_t offset = place - base_;
  const bool written = offset + bytes <= file_size_limit() && is_our_file(fd_) &&
                       pwrite(fd_, data, bytes, offset) == ssize_t(bytes);
  if (!written) memcpy(place, data, bytes);
}

void Log::start_block(RecordType type, uint32_t record_bytes, uint64_t exhausted) {
  std::lock_guard lock(growth_mutex_);
  std::atomic<uint64_t>& cursor = cursors_[size_t(type)];
  if (full() || cursor.load() >> 32 != exhausted) return;
  const uint32_t number = header_->blocks + 1;
  if (extend_file(block_at(number) - base_, kBlockBytes) != 0) {
    full_ = true;
    return;
  }
  auto* block = reinterpret_cast<BlockHeader*>(block_at(number));
  block->record_bytes = record_bytes;
  publish(block->type, type);
  publish(header_->blocks, number);
  cursor.store(uint64_t(number) << 32, std::memory_order_release);
  // The data stays in the file; this keeps the worker's resident memory flat.
  if (exhausted) madvise(block_at(exhausted), kBlockBytes, MADV_DONTNEED);
}

uint32_t Log::append_text(TextKind kind, std::string_view text) {
  const uint32_t id = ++texts_;
  for (size_t offset = 0; offset < text.size(); offset += sizeof(TextRecord::bytes)) {
    TextRecord part{};
    part.id = id;
    part.offset = offset;
    part.total_bytes = text.size();
    part.kind = kind;
    text.copy(part.bytes, sizeof(part.bytes), offset);
    append(part);
  }
  return id;
}

uint32_t Log::append_once(TextKind kind, std::string_view text) {
  std::string key(1, char(kind));
  key += text;
  std::lock_guard lock(known_texts_mutex_);
  if (known_text_bytes_ >= kMaxKnownTextBytes) {
    known_texts_.clear();
    known_text_bytes_ = 0;
  }
  const auto [entry, is_new] = known_texts_.try_emplace(std::move(key));
  if (is_new) {
    known_text_bytes_ += text.size() + kBytesAroundKnownText;
    entry->second = append_text(kind, text);
  }
  return entry->second;
}

void Log::problem(std::string_view message) {
  if (problems_++ < kMaxProblems) append_once(TextKind::Problem, message);
}

}  // namespace gpuprobe
