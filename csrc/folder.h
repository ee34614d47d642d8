#pragma once

#include <sys/stat.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "format.h"

namespace gpuprobe {

constexpr char kProcessSuffix[] = ".gprec", kStepsSuffix[] = ".gpsteps",
               kWindowSuffix[] = ".gpwindow", kDraftSuffix[] = ".draft";

// Writing any file past this raises SIGXFSZ, which would kill the process.
uint64_t file_size_limit();
// Returns 0 or an errno.
int write_at(int fd, const std::string& bytes, size_t offset);
Stop stop_for(int error);

// Closes its descriptor.
struct OpenFile {
  explicit OpenFile(int descriptor) : fd(descriptor) {}
  OpenFile(const OpenFile&) = delete;
  ~OpenFile();
  const int fd;
};

// The folder that all processes of a run write into. Whoever needs room makes it, from any
// process's files, and the files themselves are the only account of what is used.
class Folder {
 public:
  // A cap of 0 is none.
  Folder(const std::string& path, uint64_t cap);

  // Negative if it cannot be reached. It follows the folder if that is moved.
  int descriptor();
  int open(const std::string& name, int flags);
  std::vector<std::string> names();

  // Calls `write`, which returns 0 or an errno, once there is room for `bytes` more. What is not
  // `essential` never takes the last of a disk, which the server needs too.
  Stop write_within_cap(size_t bytes, bool essential, const std::function<int()>& write);
  // No other process of the run is inside this or `write_within_cap` meanwhile.
  void alone(const std::function<void()>& action);

  const std::string& path() const { return path_; }
  uint64_t cap() const { return cap_; }
  // At the last look, this one included.
  size_t living_processes() const { return living_processes_; }

  // Beyond what is left to the server.
  uint64_t room_on_disk();

  std::string own_stem;  // PID-TIME
  int64_t own_start = 0;
  std::atomic<int64_t> clock_offset{0};  // of files' times from the time line

 private:
  Stop make_room(size_t bytes, bool essential);

  const std::string path_;
  const uint64_t cap_;
  std::atomic<int> fd_{-1};
  struct stat identity_{};

  std::mutex mutex_;
  // Far from any limit, so much may be written with no further look.
  uint64_t allowance_ = 0;
  uint64_t freed_on_a_low_disk_ = 0;
  std::chrono::steady_clock::time_point allowance_ends_;
  std::atomic<size_t> living_processes_{1};
};

}  // namespace gpuprobe
