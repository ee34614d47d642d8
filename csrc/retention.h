#pragma once

#include <functional>
#include <string>
#include <vector>

#include "folder.h"

namespace gpuprobe {

// A process shows that it is alive by a lock on its file, which ends with it.
void mark_as_alive(int fd);

// One look at a run's files, and the order in which they go when there is no room.
class Retention {
 public:
  explicit Retention(Folder& folder);

  uint64_t bytes() const;
  size_t living_processes() const;
  // Returns whether it got that far. Only what is `essential` may take the newest window.
  bool shrink_to(uint64_t most, bool essential);
  // Returns how many bytes went.
  uint64_t drop_steps(uint64_t bytes_wanted);

 private:
  // A process is of an earlier start if it had ended before any that lives began.
  enum class Kind { Other, Steps, Window, Living, Ended, OfAnEarlierStart };
  struct File {
    std::string name, stem;
    Kind kind;
    uint64_t bytes;
    int64_t time;
    int64_t working_step;  // at which a window began
    int64_t written;
  };

  uint64_t bytes_of(Kind kind) const;
  const File* oldest(Kind kind) const;
  bool drop_oldest(Kind kind);
  bool drop_process(Kind kind);
  bool thin_windows();
  void drop(const std::function<bool(const File&)>& is_chosen);

  Folder& folder_;
  std::vector<File> files_;  // oldest first
};

}  // namespace gpuprobe
