#include "timing_request.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <utility>

namespace gpuprobe {
namespace {

using namespace std::chrono_literals;

constexpr char kUsersRequest[] = "../.timing-request", kChange[] = ".timing-change";
constexpr int64_t kMostSteps = 10'000;
constexpr size_t kMostRequestBytes = 1 << 16;
constexpr auto kBetweenPolls = 20ms;
// Every rank has looked at the file by then.
constexpr double kNoticeSeconds = 0.35;
constexpr auto kBetweenChanges = 10min;
// That time doubles, so that the budget of records lasts for months.
constexpr int kChangesPerDoubling = 8;

}  // namespace

TimingRequests::TimingRequests(Folder& folder, Timing& timing)
    : folder_(folder),
      timing_(timing),
      seen_(read(kUsersRequest).id),
      last_request_(seen_),
      last_change_(read(kChange).id) {}

// "ID STEPS DECODE_STEPS", and then lines of "PROCESS FLOOR START", where PROCESS may be *.
TimingRequests::Request TimingRequests::read(const char* name) {
  const OpenFile file(folder_.open(name, O_RDONLY));
  if (file.fd < 0) return {};
  std::string text(kMostRequestBytes, '\0');
  // Unlike read, this takes nothing from a pipe.
  text.resize(std::max<ssize_t>(pread(file.fd, text.data(), text.size(), 0), 0));
  Request request;
  if (text.empty() || text.back() != '\n' ||
      sscanf(text.c_str(), "%10" SCNu32 " %9" SCNd64 " %9" SCNd64, &request.id, &request.steps,
             &request.decode_steps) != 3 ||
      request.steps < 1) {
    return {};
  }
  for (const std::string& line : {"\n" + folder_.own_stem + " ", std::string("\n* ")}) {
    const size_t found = text.find(line);
    if (found != std::string::npos && sscanf(&text[found + line.size()], "%18" SCNd64 " %18" SCNd64,
                                             &request.floor, &request.start) == 2) {
      break;
    }
  }
  return request;
}

void TimingRequests::poll() {
  const Steady::time_point now = Steady::now();
  if (now < next_poll_) return;
  next_poll_ = now + kBetweenPolls;
  answer_the_user();
  if (!timing_.may_time_changes()) return;

  const int64_t steps = timing_.progress().working_steps;
  const double seconds = std::chrono::duration<double>(now - rate_measured_).count();
  const double rate = double(steps - steps_when_measured_) / seconds;
  if (seconds >= 1) rate_measured_ = now, steps_when_measured_ = steps;
  steps_per_second_ = seconds >= 1 ? rate : std::max(steps_per_second_, rate);
  if (join_change(steps) || !change_is_waiting_ || now < next_change_) return;
  folder_.alone([&] {
    const int64_t steps_now = timing_.progress().working_steps;
    if (!join_change(steps_now)) announce_change(steps_now);
  });
}

void TimingRequests::answer_the_user() {
  const Request request = read(kUsersRequest);
  if (std::exchange(seen_, request.id) == request.id) return;
  const bool is_ours = request.start >= 0 && std::exchange(last_request_, request.id) != request.id;
  timing_.ask(request.id, request.start, is_ours ? std::min(request.steps, kMostSteps) : 0,
              request.decode_steps);
}

// Replicas that do not keep pace with the one that saw the change have run other numbers of steps.
bool TimingRequests::join_change(int64_t working_steps) {
  const Request change = read(kChange);
  if (!change.id || std::exchange(last_change_, change.id) == change.id) return false;
  // The ranks' ten minutes do not end at quite the same moment.
  if (working_steps < change.floor || working_steps > change.start ||
      Steady::now() + 1s < next_change_) {
    return false;
  }
  timing_.time_change(change.start);
  change_is_waiting_ = false;
  next_change_ = Steady::now() + kBetweenChanges * (1 << changes_timed_++ / kChangesPerDoubling);
  return true;
}

void TimingRequests::announce_change(int64_t working_steps) {
  const int64_t notice = 2 + int64_t(steps_per_second_ * kNoticeSeconds);
  const std::string text = std::to_string(std::max(last_change_ + 1, 1u)) + " " +
                           std::to_string(WindowPolicy::kWindowSteps) + " 0\n* " +
                           std::to_string(working_steps - notice) + " " +
                           std::to_string(working_steps + notice) + "\n";
  if (const OpenFile file(folder_.open(kChange, O_WRONLY | O_CREAT | O_TRUNC)); file.fd >= 0) {
    write_at(file.fd, text, 0);
  }
  join_change(working_steps);
}

}  // namespace gpuprobe
