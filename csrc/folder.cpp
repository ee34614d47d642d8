#include "folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <thread>

#include "retention.h"

namespace gpuprobe {
namespace {

using namespace std::chrono_literals;
using Steady = std::chrono::steady_clock;

constexpr uint64_t kNoCap = uint64_t(1) << 62;
constexpr uint64_t kMostBytesLeftFree = 256 << 20;
constexpr uint64_t kShareOfDiskLeftFree = 20;
// For names, which a step's thread writes without asking.
constexpr uint64_t kShareOfCapLeftFree = 32;
constexpr uint64_t kMostWriters = 1024;
constexpr auto kAllowanceLasts = 10s;
// A process may be stopped with the lock in its hands.
constexpr auto kPatience = 250ms;

uint64_t free_bytes(int fd, bool with_reserve) {
  struct statvfs disk{};
  if (fstatvfs(fd, &disk) != 0 || !disk.f_blocks) return kNoCap;
  const uint64_t share = disk.f_blocks * disk.f_frsize / kShareOfDiskLeftFree;
  const uint64_t free = disk.f_bavail * disk.f_frsize;
  return with_reserve ? free : free - std::min({free, share, kMostBytesLeftFree});
}

// A program that has closed its standard streams may still write to their numbers.
int clear_of_standard_streams(int fd) {
  if (fd < 0 || fd > STDERR_FILENO) return fd;
  const OpenFile low(fd);
  return fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
}

int open_folder(const std::string& path) {
  return clear_of_standard_streams(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

// The kernel ends such a lock with its process, and a forked child does not inherit it.
void lock_for_a_moment(int fd) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  const auto deadline = Steady::now() + kPatience;
  while (fcntl(fd, F_SETLK, &lock) != 0 && (errno == EAGAIN || errno == EACCES) &&
         Steady::now() < deadline) {
    std::this_thread::sleep_for(100us);
  }
}

}  // namespace

uint64_t file_size_limit() {
  rlimit limit{};
  return getrlimit(RLIMIT_FSIZE, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}

int write_at(int fd, const std::string& bytes, size_t offset) {
  if (offset + bytes.size() > file_size_limit()) return EFBIG;
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t written = pwrite(fd, bytes.data() + done, bytes.size() - done, offset + done);
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return written ? errno : EIO;
    done += written;
  }
  return 0;
}

Stop stop_for(int error) {
  if (error == ENOSPC || error == EDQUOT) return Stop::DiskFull;
  return !error ? Stop::NotStopped : error == EFBIG ? Stop::FileLimit : Stop::WriteFailed;
}

OpenFile::~OpenFile() {
  if (fd >= 0) close(fd);
}

Folder::Folder(const std::string& path, uint64_t cap) : path_(path), cap_(cap ? cap : kNoCap) {
  if (!path.empty()) fd_ = open_folder(path);
  fstat(fd_, &identity_);
}

// A program may close our descriptor, and reuse its number for a file of its own. Another folder
// that has taken the name is another run's.
int Folder::descriptor() {
  const auto is_ours = [&](int fd) {
    struct stat found{};
    return fstat(fd, &found) == 0 && found.st_dev == identity_.st_dev &&
           found.st_ino == identity_.st_ino;
  };
  if (is_ours(fd_)) return fd_;
  const int fd = open_folder(path_);
  if (fd < 0 || is_ours(fd)) return fd_ = fd;
  close(fd);
  errno = ENOENT;
  return -1;
}

int Folder::open(const std::string& name, int flags) {
  const int folder = descriptor();
  if (folder < 0) return -1;
  flags |= O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW | O_NOCTTY;
  return clear_of_standard_streams(openat(folder, name.c_str(), flags, 0600));
}

uint64_t Folder::room_on_disk() { return free_bytes(descriptor(), false); }

std::vector<std::string> Folder::names() {
  const int fd = open(".", O_RDONLY | O_DIRECTORY);
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(fd < 0 ? nullptr : fdopendir(fd), closedir);
  std::vector<std::string> found;
  while (const dirent* entry = listing ? readdir(listing.get()) : nullptr) {
    found.emplace_back(entry->d_name);
  }
  return found;
}

void Folder::alone(const std::function<void()>& action) {
  std::lock_guard among_threads(mutex_);
  const OpenFile lock(open(".lock", O_RDWR | O_CREAT));
  lock_for_a_moment(lock.fd);
  action();
}

Stop Folder::write_within_cap(size_t bytes, bool essential, const std::function<int()>& write) {
  if (std::lock_guard lock(mutex_); bytes <= allowance_ && Steady::now() < allowance_ends_) {
    allowance_ -= bytes;
    return stop_for(write());
  }
  Stop stop = Stop::NotStopped;
  alone([&] {
    stop = make_room(bytes, essential);
    if (stop == Stop::NotStopped) stop = stop_for(write());
  });
  return stop;
}

Stop Folder::make_room(size_t bytes, bool essential) {
  allowance_ = 0;
  Retention files(*this);
  living_processes_ = files.living_processes();
  const uint64_t most = cap_ - cap_ / kShareOfCapLeftFree, on_disk = room_on_disk();
  // Something else may have filled the disk, so we stop growing, and do not give up all we have.
  if (on_disk < bytes && !essential) {
    if (freed_on_a_low_disk_ < bytes) freed_on_a_low_disk_ += files.drop_steps(bytes);
    if (freed_on_a_low_disk_ < bytes) return Stop::DiskFull;
    freed_on_a_low_disk_ -= bytes;
  } else if (const uint64_t free = free_bytes(descriptor(), true); free < bytes) {
    files.drop_steps(bytes - free);
  }
  if (bytes > most || !files.shrink_to(most - bytes, essential)) return Stop::SizeCap;
  allowance_ = std::min(most - bytes - files.bytes(), on_disk) / kMostWriters;
  allowance_ends_ = Steady::now() + kAllowanceLasts;
  return Stop::NotStopped;
}

}  // namespace gpuprobe
