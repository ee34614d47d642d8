#pragma once

#include <cstddef>
#include <string>

#include "format.h"

namespace gpuprobe {

// Writing any file past this raises SIGXFSZ, which would kill the process.
uint64_t file_size_limit();

// Decides whether a recording may grow: within the cap that all processes of a run share, and
// without taking the last of a disk that the server needs too.
class DiskSpace {
 public:
  // A cap of 0 is none.
  DiskSpace(const std::string& folder, uint64_t cap) : ledger_(folder + "/.ledger"), cap_(cap) {}

  // Asks for `more` bytes for the open file `fd`, which has `size` now.
  Stop claim(int fd, size_t size, size_t more) const;

 private:
  uint64_t add_to_ledger(size_t bytes) const;

  const std::string ledger_;
  const uint64_t cap_;
};

}  // namespace gpuprobe
