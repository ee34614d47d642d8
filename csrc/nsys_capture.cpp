#include "nsys_capture.h"

#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <thread>
#include <utility>

#include "settings.h"

namespace gpuprobe {

using namespace std::chrono_literals;

NsysCapture::NsysCapture()
    : folder_(variable("GPUPROBE_RUN") + "/nsys/"),
      first_step_(number_variable("GPUPROBE_NSYS_SKIP")),
      step_count_(number_variable("GPUPROBE_NSYS_STEPS")) {}

bool NsysCapture::advance(StepKind kind, const Action& open_range, const Action& close_range) {
  if (!step_count_) return true;
  const uint64_t stop = first_step_ + step_count_;
  const uint64_t number = steps_begun_;
  if (number == first_step_ && !std::exchange(joined_, true)) {
    leads_ = create(".claimed");
    if (leads_) {
      open_range();
      create(".started");
    }
    await(".started");
    // nsys reaches the other processes in its own time, unless they ask it themselves.
    if (!leads_) open_range();
  }
  if (kind == StepKind::Empty) return joined_ && number <= stop;
  steps_begun_ += 1;
  // A step late, so that the GPU and the other ranks have finished the last one.
  if (number == stop + 1 && leads_) {
    create(".ending");
    close_range();  // Returns when nsys has written its report.
    create(".ended");
  }
  return number >= first_step_ && number < stop;
}

bool NsysCapture::create(const char* marker) const {
  const int fd = open((folder_ + marker).c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (fd >= 0) close(fd);
  return fd >= 0;
}

void NsysCapture::await(const char* marker) const {
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  while (access((folder_ + marker).c_str(), F_OK) != 0 &&
         std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
  }
}

}  // namespace gpuprobe
