#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "background.h"
#include "format.h"

namespace gpuprobe {

// A descriptor that knows whether it is still ours: a program may close it, and reuse its number
// for a file of its own. We never use the file position, so it can hold a mark.
class OwnFile {
 public:
  OwnFile() = default;
  explicit OwnFile(int fd);
  // Negative if it is no longer ours.
  int fd() const;
  void close();

 private:
  int fd_ = -1;
};

// Where a span waits, on disk, until a slice has counted it. Nothing is mapped, since a mapping
// of a file that someone truncates kills the process.
class Ring {
 public:
  Ring(uint32_t slots, std::function<void()> wake_keeper);

  uint32_t slots() const { return slots_; }
  uint32_t stretch() const { return slots_ / 4; }
  size_t end_offset() const { return kRingOffset + size_t(slots_) * sizeof(Span); }

  // On the step's thread. A span may be written again and again, until it is `final`.
  void write(Span span, bool final);

  // The rest is for the keeper, which must not wait for itself.
  bool has_room_for(int64_t serial);
  // Final spans that it has not yet been given.
  std::vector<Span> take();
  // Slots before this serial may be reused.
  void release_until(int64_t serial);
  // Nothing can be released for now, so no step may wait for it.
  void give_up_waiting();
  // Writes what was `taken` and all that is newer into the next file, and from then on into both.
  int copy_to(OwnFile next, const std::vector<Span>& taken);
  void keep_only(OwnFile file);

  int64_t spans_begun() const { return begun_; }
  uint64_t spans_lost() const { return lost_; }
  bool missed_a_write() const { return missed_; }

 private:
  bool has_room_locked(int64_t serial) const {
    return !may_wait_ || serial < released_until_ + slots_;
  }
  bool write_slot(const OwnFile& file, const Span& span) const;

  const uint32_t slots_;
  const std::function<void()> wake_keeper_;
  std::mutex mutex_;
  Condition released_;
  OwnFile file_;
  std::optional<OwnFile> next_file_;
  std::vector<Span> final_;
  std::optional<Span> unfinished_;
  int64_t released_until_ = 0;
  bool may_wait_ = true;
  std::atomic<int64_t> begun_{0};
  std::atomic<uint64_t> lost_{0};
  std::atomic<bool> missed_{false};
};

}  // namespace gpuprobe
