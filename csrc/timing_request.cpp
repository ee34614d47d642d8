#include "timing_request.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <utility>

namespace gpuprobe {
namespace {

struct Request {
  uint32_t id = 0;
  uint32_t steps = 0;
};

// Anything but a whole, well-formed line is no request.
Request read_request(const std::string& path) {
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW | O_NOCTTY);
  if (fd < 0) return {};
  char text[32];
  // Unlike read, this takes nothing from a pipe.
  const ssize_t length = pread(fd, text, sizeof(text), 0);
  close(fd);
  if (length < 1 || text[length - 1] != '\n') return {};
  const char* end = text + length - 1;
  Request request;
  const auto id = std::from_chars(text, end, request.id);
  if (id.ec != std::errc() || *id.ptr != ' ') return {};
  const auto steps = std::from_chars(id.ptr + 1, end, request.steps);
  return steps.ec == std::errc() && steps.ptr == end ? request : Request{};
}

}  // namespace

// A request counts once, and one that is older than this process was not meant for it.
TimingRequests::TimingRequests(const std::string& path)
    : path_(path), last_request_(read_request(path).id) {}

std::optional<uint32_t> TimingRequests::poll() {
  const Request request = read_request(path_);
  if (std::exchange(seen_, request.id) == request.id) return std::nullopt;
  if (!request.id) return 0;
  if (std::exchange(last_request_, request.id) == request.id) return 0;
  return std::min(request.steps, kMostSteps);
}

}  // namespace gpuprobe
