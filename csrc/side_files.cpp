#include "side_files.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>

namespace gpuprobe {
namespace {

// A file is what goes at once, and what a reader walks through to find a step.
constexpr uint64_t kLargestStepsFile = 4 << 20, kShareOfCapForAStepsFile = 128;
constexpr uint64_t kLargestWindowFile = 1 << 20, kShareOfCapForAWindowFile = 16;
constexpr size_t kWindowsRemembered = 64;

}  // namespace

void SideFiles::add_steps(const std::vector<Span>& spans, const std::string& frame) {
  const uint64_t largest = std::min(
      {kLargestStepsFile, folder_.cap() / kShareOfCapForAStepsFile, file_size_limit() / 2});
  if (steps_.bytes && steps_.bytes < largest && append(steps_, frame)) return;
  // The very first span begins at time 1.
  const int64_t time = spans[0].start > 1 ? spans[0].start : spans[0].end;
  steps_ = {folder_.own_stem + "." + std::to_string(time) + "-" + std::to_string(spans[0].number) +
            kStepsSuffix};
  append(steps_, frame);
}

bool SideFiles::add_timing(const TimedWork::Batch& batch, int64_t working_step) {
  const Window& window = batch.window;
  int64_t start = INT64_MAX, end = 0;
  for (const auto& call : batch.calls) start = std::min(start, call.start);
  for (const auto& call : batch.calls) end = std::max(end, call.start);
  for (const auto& ran : batch.operations) start = std::min(start, ran.start);
  for (const auto& ran : batch.operations) end = std::max(end, ran.start);

  WindowFile& file = windows_[window.id];
  const uint64_t largest = std::min(
      {kLargestWindowFile, folder_.cap() / kShareOfCapForAWindowFile, file_size_limit() / 2});
  const bool is_first = file.name.empty();
  if (!is_first && !end) return true;
  if (is_first || file.bytes >= largest || !is_unchanged(file)) {
    const int64_t time = is_first ? window.start : std::max(start, file.time + 1);
    const std::string name = folder_.own_stem + "." + std::to_string(time) + "-" +
                             std::to_string(is_first ? window.working_step : working_step) + "-" +
                             std::to_string(window.id) + "-" + std::to_string(int(window.cause));
    file = {{name + kWindowSuffix}, time, {}};
  }
  Texts names;
  for (const OperationRecord& operation : batch.operations) {
    if (operation.name && file.names.insert(operation.name).second) {
      names.emplace(operation.name, work_.name(operation.name));
    }
  }
  const bool stored = !end || append(file, Frame(FrameType::Timing)
                                               .covering(0, 0, start, end)
                                               .add(Section::Calls, batch.calls)
                                               .add(Section::Operations, batch.operations)
                                               .add(Section::Messages, batch.messages)
                                               .add(Section::Names, names)
                                               .compressed());
  if (!stored) file.names.clear();
  if (windows_.size() > kWindowsRemembered) windows_.erase(windows_.begin());
  return stored;
}

void SideFiles::add_to_window(uint32_t window, const std::string& frame) {
  if (const auto found = windows_.find(window); found != windows_.end()) {
    append(found->second, frame);
  }
}

bool SideFiles::is_unchanged(const File& file) {
  struct stat found{};
  fstatat(folder_.descriptor(), file.name.c_str(), &found, AT_SYMLINK_NOFOLLOW);
  return size_t(found.st_size) == file.bytes;
}

bool SideFiles::append(File& file, const std::string& frame) {
  const Stop stop = folder_.write_within_cap(frame.size(), false, [&] {
    if (!is_unchanged(file)) return ESTALE;
    const OpenFile opened(folder_.open(file.name, O_WRONLY | (file.bytes ? 0 : O_CREAT)));
    return opened.fd < 0 ? errno : write_at(opened.fd, frame, file.bytes);
  });
  if (stop == Stop::NotStopped) file.bytes += frame.size();
  return stop == Stop::NotStopped;
}

}  // namespace gpuprobe
