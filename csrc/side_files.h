#pragma once

#include <map>
#include <set>
#include <string>

#include "folder.h"
#include "frames.h"
#include "timed_work.h"

namespace gpuprobe {

// A process's files of sealed steps and of timing windows. Anyone may delete them at any moment,
// so none is held open, and each can be read without the others.
class SideFiles {
 public:
  SideFiles(Folder& folder, TimedWork& work) : folder_(folder), work_(work) {}

  void add_steps(const std::vector<Span>& spans, const std::string& frame);
  // Returns whether it was stored.
  bool add_timing(const TimedWork::Batch& batch, int64_t working_step);
  // The steps in and around a window stay for as long as it does.
  void add_to_window(uint32_t window, const std::string& frame);

 private:
  struct File {
    std::string name;
    size_t bytes = 0;
  };
  struct WindowFile : File {
    int64_t time = 0;
    std::set<uint64_t> names;
  };

  bool is_unchanged(const File& file);
  bool append(File& file, const std::string& frame);

  Folder& folder_;
  TimedWork& work_;
  File steps_;
  std::map<uint32_t, WindowFile> windows_;
};

}  // namespace gpuprobe
