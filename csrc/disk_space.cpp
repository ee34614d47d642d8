#include "disk_space.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>

namespace gpuprobe {
namespace {

constexpr uint64_t kMostBytesLeftFree = 256 << 20;
constexpr uint64_t kShareOfDiskLeftFree = 20;
constexpr size_t kBytesPerMark = kHeaderBytes;
// Marks that other processes may add between our look at the ledger and our write.
constexpr size_t kLedgerSlack = 4096;

bool would_fill_disk(int fd, size_t more) {
  struct statvfs disk{};
  if (fstatvfs(fd, &disk) != 0 || !disk.f_blocks) return false;
  const uint64_t share = disk.f_blocks * disk.f_frsize / kShareOfDiskLeftFree;
  return disk.f_bavail * disk.f_frsize < more + std::min(share, kMostBytesLeftFree);
}

}  // namespace

uint64_t file_size_limit() {
  rlimit limit{};
  return getrlimit(RLIMIT_FSIZE, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}

// The ledger's length is the run's total. Appending is atomic, so no process waits for another,
// and none can be killed with a lock in its hands. Returns 0 if the ledger cannot be used.
uint64_t DiskSpace::add_to_ledger(size_t bytes) const {
  static const char marks[kBlockBytes / kBytesPerMark] = {};
  const int fd = open(ledger_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  if (fd < 0) return 0;
  struct stat found{};
  const bool written = fstat(fd, &found) == 0 && found.st_size + kLedgerSlack < file_size_limit() &&
                       write(fd, marks, std::min(bytes / kBytesPerMark, sizeof(marks))) > 0;
  const off_t length = written ? lseek(fd, 0, SEEK_CUR) : 0;
  close(fd);
  return std::max<off_t>(length, 0) * (kBytesPerMark + 1 /* the mark itself */);
}

Stop DiskSpace::claim(int fd, size_t size, size_t more) const {
  if (size + more > file_size_limit()) return Stop::FileLimit;
  if (would_fill_disk(fd, more)) return Stop::DiskFull;
  if (cap_ && std::max<uint64_t>(add_to_ledger(more), size + more) > cap_) return Stop::SizeCap;
  return Stop::NotStopped;
}

}  // namespace gpuprobe
