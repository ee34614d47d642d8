#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace gpuprobe {

// Follows the file by which gpuprobe/record/timing_request.py asks for a window: "ID STEPS\n".
// Only our own thread polls it, so no step ever waits for the file system.
class TimingRequests {
 public:
  static constexpr uint32_t kMostSteps = 10'000;

  explicit TimingRequests(const std::string& path);

  // How many steps to time from now on, if that has changed: 0 when a request is withdrawn.
  std::optional<uint32_t> poll();
  // The request that was in the file at the last poll, or 0.
  uint32_t seen() const { return seen_; }

 private:
  const std::string path_;
  uint32_t seen_ = 0;
  uint32_t last_request_;
};

}  // namespace gpuprobe
