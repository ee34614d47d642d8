#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "clock.h"
#include "folder.h"
#include "frames.h"
#include "ring.h"
#include "shared_field.h"

namespace gpuprobe {

// Of the time line that earlier processes of this boot have used in the folder.
std::optional<int64_t> inherited_clock_lead(Folder& folder);

// One process's file. It is valid at every instant, and all that it holds is in memory too, so it
// can be written anew: to make it smaller, or because someone truncated or deleted it.
class Log {
 public:
  Log(Folder& folder, Clock& clock, TimingMode timing, std::function<void()> wake_keeper);

  bool usable() const { return usable_; }
  Ring ring;

  // Its fields are atomic, and reach the file with `save_header`.
  Header& header() { return header_; }
  void save_header();
  void set_progress(const Progress& progress);
  void set_alive(int64_t time, bool exits);
  void lose(Loss why, uint64_t count = 1) { add_to(header_.losses[size_t(why)], count); }

  void add_facts(std::string_view json);
  void problem(std::string_view message);
  // A reason is kept for good. Range names may hold a step number, and go with their spans.
  uint32_t reason_id(std::string_view reason) { return name_id(reason, INT64_MAX); }
  uint32_t name_id(std::string_view name, int64_t serial);

  // The rest is for the keeper.
  Texts names_in(const std::vector<Span>& spans);
  void forget_names_before(int64_t serial);
  bool append(const std::string& frame);
  bool is_whole();
  // Since it was last written anew.
  bool has_grown_by(size_t bytes);
  // With our own notes, these `frames`, and the spans that no slice among them has counted.
  bool rewrite(const std::string& frames, const std::vector<Span>& unsealed);

 private:
  struct Name {
    uint32_t id;
    int64_t last_serial;
  };

  void add_note(Section section, std::string_view text);
  int append_locked(const std::string& frame);
  bool is_intact_locked() const;
  std::string header_bytes_locked();
  int replace_file(const std::string& notes, const std::string& frames,
                   const std::vector<Span>& unsealed);

  Folder& folder_;
  std::string name_;
  bool usable_ = false;
  Header header_{};

  std::mutex file_mutex_;
  OwnFile file_;
  Progress progress_{};
  Life life_{};
  std::string saved_header_;
  size_t end_ = 0, end_when_written_ = 0, frames_appended_ = 0;
  bool lacks_something_ = false;
  std::optional<std::string> appended_meanwhile_;  // while it is being written anew

  std::mutex texts_mutex_;
  uint32_t last_text_id_ = 0;
  Texts facts_, problems_;
  std::atomic<size_t> fact_bytes_{0};
  std::map<std::string, Name, std::less<>> names_;
  std::map<uint32_t, const std::string*> names_by_id_;
};

}  // namespace gpuprobe
