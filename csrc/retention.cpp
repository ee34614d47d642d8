#include "retention.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string_view>

#include "thinning.h"

namespace gpuprobe {
namespace {

// Of the cap. Within these shares they outlast all single steps.
constexpr uint64_t kShareForEarlierStarts = 3, kShareForWindows = 4;
constexpr uint64_t kSameWindowNs = 600'000'000'000;
constexpr char kDroppedMarker[] = ".processes-dropped";

bool ends_with(std::string_view name, std::string_view suffix) {
  return name.size() > suffix.size() && name.substr(name.size() - suffix.size()) == suffix;
}

struct flock first_byte() {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_len = 1;
  return lock;
}

// If that cannot be told, it is.
bool is_alive(Folder& folder, const std::string& name) {
  const OpenFile file(folder.open(name, O_RDONLY));
  struct flock lock = first_byte();
  if (fcntl(file.fd, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK) return true;
  // It may have just put a new file in this one's place.
  struct stat found{};
  return fstat(file.fd, &found) != 0 || !found.st_nlink;
}

}  // namespace

void mark_as_alive(int fd) {
  struct flock lock = first_byte();
  fcntl(fd, F_SETLK, &lock);
}

Retention::Retention(Folder& folder) : folder_(folder) {
  const int fd = folder.descriptor();
  int64_t living_since = folder.own_start;
  for (const std::string& name : folder.names()) {
    struct stat found{};
    if (fstatat(fd, name.c_str(), &found, AT_SYMLINK_NOFOLLOW) != 0 || !S_ISREG(found.st_mode)) {
      continue;
    }
    const size_t hidden = name[0] == '.';
    File file{name, name.substr(hidden, name.find('.', 1) - hidden), Kind::Other, 0, 0, 0, 0};
    file.bytes = found.st_size;
    if (sscanf(name.c_str(), "%*u-%" SCNd64 ".%" SCNd64 "-%" SCNd64, &file.time, &file.time,
               &file.working_step) > 0) {
      if (ends_with(name, kStepsSuffix)) file.kind = Kind::Steps;
      if (ends_with(name, kWindowSuffix)) file.kind = Kind::Window;
      // Closing any descriptor of our own file would end our lock.
      // An empty one stands for a process that could not be recorded.
      if (ends_with(name, kProcessSuffix) && (file.bytes || file.stem == folder.own_stem)) {
        const bool alive = file.stem == folder.own_stem || is_alive(folder, name);
        file.kind = alive ? Kind::Living : Kind::Ended;
        file.written = found.st_mtim.tv_sec * 1'000'000'000 + found.st_mtim.tv_nsec;
        if (alive) living_since = std::min(living_since, file.time);
      }
    }
    // A kill leaves a draft behind. Its writer holds the lock on it from the start.
    if (ends_with(name, kDraftSuffix) && found.st_size && !is_alive(folder, name)) {
      unlinkat(fd, name.c_str(), 0);
    } else {
      files_.push_back(std::move(file));
    }
  }
  for (File& file : files_) {
    const bool had_ended = file.written - folder.clock_offset < living_since;
    if (file.kind == Kind::Ended && had_ended) file.kind = Kind::OfAnEarlierStart;
  }
  std::sort(files_.begin(), files_.end(), [](auto& a, auto& b) { return a.time < b.time; });
}

uint64_t Retention::bytes() const {
  uint64_t sum = 0;
  for (const File& file : files_) sum += file.bytes;
  return sum;
}

uint64_t Retention::bytes_of(Kind kind) const {
  uint64_t sum = 0;
  for (const File& file : files_) sum += file.kind == kind ? file.bytes : 0;
  return sum;
}

size_t Retention::living_processes() const {
  const auto is_living = [](const File& file) { return file.kind == Kind::Living; };
  return std::max<size_t>(std::count_if(files_.begin(), files_.end(), is_living), 1);
}

bool Retention::shrink_to(uint64_t most, bool essential) {
  const uint64_t cap = folder_.cap();
  while (bytes() > most) {
    const bool dropped = (bytes_of(Kind::OfAnEarlierStart) > cap / kShareForEarlierStarts &&
                          drop_process(Kind::OfAnEarlierStart)) ||
                         (bytes_of(Kind::Window) > cap / kShareForWindows && thin_windows()) ||
                         drop_oldest(Kind::Steps) || thin_windows() ||
                         (essential && (drop_process(Kind::OfAnEarlierStart) ||
                                        drop_oldest(Kind::Window) || drop_process(Kind::Ended)));
    if (!dropped) return false;
  }
  return true;
}

uint64_t Retention::drop_steps(uint64_t bytes_wanted) {
  const uint64_t before = bytes();
  while (before - bytes() < bytes_wanted && drop_oldest(Kind::Steps)) {
  }
  return before - bytes();
}

const Retention::File* Retention::oldest(Kind kind) const {
  const auto found =
      std::find_if(files_.begin(), files_.end(), [&](auto& file) { return file.kind == kind; });
  return found == files_.end() ? nullptr : &*found;
}

bool Retention::drop_oldest(Kind kind) {
  const File* file = oldest(kind);
  if (file) drop([name = file->name](const File& other) { return other.name == name; });
  return file;
}

// The marker holds the time in the name of the newest, by which a reader tells whose start it was.
bool Retention::drop_process(Kind kind) {
  const File* file = oldest(kind);
  if (!file) return false;
  const OpenFile marker(folder_.open(kDroppedMarker, O_RDWR | O_CREAT));
  char known[24] = {};
  if (pread(marker.fd, known, sizeof(known) - 1, 0) <= 0 || atoll(known) < file->time) {
    write_at(marker.fd, std::to_string(file->time), 0);
  }
  drop([stem = file->stem](const File& other) { return other.stem == stem; });
  return true;
}

// A window goes from all ranks at once, since its collectives are matched between them.
bool Retention::thin_windows() {
  std::map<std::string, std::vector<const File*>> by_process;
  const std::vector<const File*>* most = nullptr;
  for (const File& file : files_) {
    if (file.kind != Kind::Window) continue;
    auto& own = by_process[file.stem];
    own.push_back(&file);
    if (!most || own.size() > most->size()) most = &own;
  }
  if (!most || most->size() < 2) return false;
  std::vector<int64_t> moments;
  for (const File* file : *most) moments.push_back(file->time);
  // With little room, the newest is worth more than the first.
  const File chosen = *(*most)[most->size() > 2 ? least_missed(moments) : 0];
  drop([&](const File& file) {
    const uint64_t apart =
        uint64_t(std::max(file.time, chosen.time)) - uint64_t(std::min(file.time, chosen.time));
    return file.name == chosen.name ||
           (file.kind == Kind::Window && file.stem != chosen.stem &&
            file.working_step == chosen.working_step && apart < kSameWindowNs);
  });
  return true;
}

// A file that will not go still counts, and is not tried again.
void Retention::drop(const std::function<bool(const File&)>& is_chosen) {
  for (File& file : files_) {
    if (!file.name.empty() && is_chosen(file)) {
      if (unlinkat(folder_.descriptor(), file.name.c_str(), 0) == 0 || errno == ENOENT) {
        file.bytes = 0;
      }
      file.kind = Kind::Other;
      file.name.clear();
    }
  }
}

}  // namespace gpuprobe
