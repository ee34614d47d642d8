#include "log.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <utility>

#include "retention.h"
#include "settings.h"

namespace gpuprobe {
namespace {

constexpr uint32_t kFewestSlots = 64, kMostSlots = 2048;
constexpr uint64_t kShareOfCapForARing = 32;
constexpr size_t kMostFactBytes = 4 << 20;
constexpr size_t kMostProblems = 64, kMostReasons = 1024, kMostNames = 1 << 16;
constexpr size_t kLargestUnaskedNote = 1024;
constexpr int64_t kBetweenSignsOfLifeNs = 500'000'000;
// Every reader decodes them all.
constexpr size_t kMostFramesAppended = 48;

uint32_t ring_slots(Folder& folder) {
  const uint64_t room = std::min(folder.cap(), folder.room_on_disk());
  const uint64_t most_bytes = std::min(room / kShareOfCapForARing, file_size_limit() / 4);
  uint32_t slots = kMostSlots;
  while (slots > kFewestSlots && slots * sizeof(Span) > most_bytes) slots /= 2;
  return slots;
}

// It makes the empty file for us: see gpuprobe/record/unrecorded.py.
void tell_the_launcher() {
  const std::string given = variable("GPUPROBE_LAUNCHER"), name = given.substr(0, given.find(' '));
  sockaddr_un address{AF_UNIX, {}};
  if (name.empty() || name.size() >= sizeof(address.sun_path)) return;
  name.copy(address.sun_path + 1, name.size());
  const OpenFile sender(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const std::string message = given + " " + std::to_string(getpid());
  sendto(sender.fd, message.data(), message.size(), MSG_NOSIGNAL,
         reinterpret_cast<sockaddr*>(&address), offsetof(sockaddr_un, sun_path) + 1 + name.size());
}

}  // namespace

std::optional<int64_t> inherited_clock_lead(Folder& folder) {
  const std::string boot = boot_name();
  for (const std::string& name : boot.empty() ? std::vector<std::string>() : folder.names()) {
    if (name.find(kProcessSuffix) == std::string::npos) continue;
    Header header{};
    const OpenFile file(folder.open(name, O_RDONLY));
    if (pread(file.fd, &header, sizeof(header), 0) == sizeof(header) &&
        header.version == kFormatVersion && header.checksum == checksum_of(header) &&
        boot.compare(0, sizeof(header.boot), header.boot, boot.size()) == 0) {
      return header.clock_lead;
    }
  }
  return std::nullopt;
}

Log::Log(Folder& folder, Clock& clock, TimingMode timing, std::function<void()> wake_keeper)
    : ring(ring_slots(folder), std::move(wake_keeper)), folder_(folder) {
  memcpy(header_.magic, kMagic, sizeof(kMagic));
  header_.version = kFormatVersion;
  header_.ring_slots = ring.slots();
  header_.pid = getpid();
  header_.device = -1;
  header_.timing = timing;
  gethostname(header_.host, sizeof(header_.host) - 1);
  boot_name().copy(header_.boot, sizeof(header_.boot) - 1);
  header_.clock_lead = clock.lead();
  // The time keeps a reused pid apart.
  folder.own_start = clock.now();
  folder.clock_offset = clock.offset();
  folder.own_stem = std::to_string(getpid()) + "-" + std::to_string(folder.own_start);
  name_ = folder.own_stem + kProcessSuffix;
  if (folder.path().empty()) return;
  set_alive(clock.steady_now(), false);

  int error = 0;
  const std::string frames =
      Frame(FrameType::Notes).add(Section::ClockSteps, clock.steps()).plain();
  const Stop stop = folder.write_within_cap(ring.end_offset() + frames.size(), true,
                                            [&] { return error = replace_file(frames, "", {}); });
  usable_ = stop == Stop::NotStopped;
  if (usable_) return;
  // An empty file tells the reader that a process is missing.
  const OpenFile empty(folder.open(name_, O_WRONLY | O_CREAT));
  if (empty.fd < 0) tell_the_launcher();
  fprintf(
      stderr, "gpuprobe: process %d is not recorded: cannot write %s/%s: %s\n", getpid(),
      folder.path().c_str(), name_.c_str(),
      stop == Stop::SizeCap ? "--max-size is too small for so many processes" : strerror(error));
}

std::string Log::header_bytes_locked() {
  Header copy;
  peek_words(header_, copy);
  copy.progress = progress_;
  copy.spans = ring.spans_begun();
  copy.losses[size_t(Loss::Spans)] = ring.spans_lost();
  copy.checksum = checksum_of(copy);
  std::string bytes(kRingOffset, '\0');
  for (const size_t offset : {size_t(0), kHeaderCopyBytes}) {
    memcpy(bytes.data() + offset, &copy, sizeof(copy));
  }
  static_assert(sizeof(Header) + sizeof(Life) <= kHeaderCopyBytes);
  memcpy(bytes.data() + kHeaderCopyBytes - sizeof(Life), &life_, sizeof(Life));
  return bytes;
}

void Log::save_header() {
  if (!usable_) return;
  std::lock_guard lock(file_mutex_);
  std::string bytes = header_bytes_locked();
  if (bytes != saved_header_ && write_at(file_.fd(), bytes, 0) == 0) {
    saved_header_ = std::move(bytes);
  }
}

void Log::set_progress(const Progress& progress) {
  std::lock_guard lock(file_mutex_);
  progress_ = progress;
}

void Log::set_alive(int64_t time, bool exits) {
  std::lock_guard lock(file_mutex_);
  if (!exits && time - life_.alive_at < kBetweenSignsOfLifeNs) return;
  life_ = {time, exits, 0};
  life_.checksum = checksum_of(life_);
}

void Log::add_facts(std::string_view json) {
  if ((fact_bytes_ += json.size()) <= kMostFactBytes) return add_note(Section::Facts, json);
  problem("The process gave more facts about itself than are kept, so the latest are missing.");
}

void Log::problem(std::string_view message) { add_note(Section::Problems, message); }

void Log::add_note(Section section, std::string_view text) {
  if (!usable_) return;
  std::unique_lock lock(texts_mutex_);
  const auto is_same = [&](const auto& known) { return known.second == text; };
  if (section == Section::Problems && (problems_.size() >= kMostProblems ||
                                       std::any_of(problems_.begin(), problems_.end(), is_same))) {
    return;
  }
  const Texts note{{++last_text_id_, std::string(text)}};
  (section == Section::Facts ? facts_ : problems_).insert(*note.begin());
  lock.unlock();
  const std::string frame = Frame(FrameType::Notes).add(section, note).plain();
  // A step must not wait for whoever is making room.
  if (ring.spans_begun() && frame.size() <= kLargestUnaskedNote) {
    std::lock_guard file_lock(file_mutex_);
    append_locked(frame);
  } else {
    append(frame);
  }
  // Only now, so that a reader who finds fewer knows that some were lost.
  add_to(header_.notes, 1);
  save_header();
}

uint32_t Log::name_id(std::string_view name, int64_t serial) {
  std::unique_lock lock(texts_mutex_);
  if (const auto found = names_.find(name); found != names_.end()) {
    found->second.last_serial = std::max(found->second.last_serial, serial);
    return found->second.id;
  }
  if (names_.size() >= (serial == INT64_MAX ? kMostReasons : kMostNames)) return 0;
  const uint32_t id = ++last_text_id_;
  names_by_id_[id] = &names_.emplace(name, Name{id, serial}).first->first;
  lock.unlock();
  std::lock_guard file_lock(file_mutex_);
  append_locked(
      Frame(FrameType::Notes).add(Section::Names, Texts{{id, std::string(name)}}).plain());
  frames_appended_ -= frames_appended_ > 0;  // There may be one for each step, and they are cheap.
  return id;
}

Texts Log::names_in(const std::vector<Span>& spans) {
  std::vector<uint32_t> ids;
  for (const Span& span : spans) {
    for (const uint32_t id : {span.reason, span.range_name}) {
      if (id && (ids.empty() || ids.back() != id)) ids.push_back(id);
    }
  }
  Texts found;
  std::lock_guard lock(texts_mutex_);
  for (const uint32_t id : ids) {
    const auto name = names_by_id_.find(id);
    if (name != names_by_id_.end()) found.try_emplace(id, *name->second);
  }
  return found;
}

void Log::forget_names_before(int64_t serial) {
  std::lock_guard lock(texts_mutex_);
  for (auto name = names_.begin(); name != names_.end();) {
    const bool is_old = name->second.last_serial < serial;
    if (is_old) names_by_id_.erase(name->second.id);
    name = is_old ? names_.erase(name) : std::next(name);
  }
}

bool Log::is_intact_locked() const {
  struct stat open{}, named{};
  return fstat(file_.fd(), &open) == 0 && size_t(open.st_size) == end_ &&
         fstatat(folder_.descriptor(), name_.c_str(), &named, 0) == 0 &&
         named.st_ino == open.st_ino;
}

int Log::append_locked(const std::string& frame) {
  if (appended_meanwhile_) *appended_meanwhile_ += frame;
  // An append would hide that the file was truncated.
  const int error = is_intact_locked() ? write_at(file_.fd(), frame, end_) : ESTALE;
  lacks_something_ |= error != 0;
  if (error) return error;
  end_ += frame.size();
  frames_appended_ += 1;
  return 0;
}

bool Log::append(const std::string& frame) {
  const Stop stop = folder_.write_within_cap(frame.size(), true, [&] {
    std::lock_guard lock(file_mutex_);
    return append_locked(frame);
  });
  if (stop == Stop::NotStopped) return true;
  publish(header_.stop, stop);
  std::lock_guard lock(file_mutex_);
  if (appended_meanwhile_) *appended_meanwhile_ += frame;
  lacks_something_ = true;
  return false;
}

bool Log::is_whole() {
  std::lock_guard lock(file_mutex_);
  // The program ends our lock if it opens and closes the file.
  mark_as_alive(file_.fd());
  return !lacks_something_ && !ring.missed_a_write() && is_intact_locked();
}

bool Log::has_grown_by(size_t bytes) {
  std::lock_guard lock(file_mutex_);
  return end_ - end_when_written_ > bytes || frames_appended_ > kMostFramesAppended;
}

bool Log::rewrite(const std::string& frames, const std::vector<Span>& unsealed) {
  {
    std::lock_guard lock(file_mutex_);
    appended_meanwhile_ = "";
    // What someone else has added must not take the room that the new file needs.
    struct stat found{};
    if (fstat(file_.fd(), &found) == 0 && size_t(found.st_size) > end_) {
      lacks_something_ |= ftruncate(file_.fd(), end_) == 0;
    }
  }
  Frame notes(FrameType::Notes);
  {
    std::lock_guard lock(texts_mutex_);
    Texts names;
    for (const auto& [id, name] : names_by_id_) names.emplace(id, *name);
    notes.add(Section::Facts, facts_).add(Section::Problems, problems_).add(Section::Names, names);
  }
  const std::string first = notes.compressed();
  const Stop stop = folder_.write_within_cap(ring.end_offset() + first.size() + frames.size(), true,
                                             [&] { return replace_file(first, frames, unsealed); });
  publish(header_.stop, stop);
  std::lock_guard lock(file_mutex_);
  appended_meanwhile_.reset();
  return stop == Stop::NotStopped;
}

// Until the rename the old file is the whole recording, and from then on the new one.
int Log::replace_file(const std::string& notes, const std::string& frames,
                      const std::vector<Span>& unsealed) {
  const std::string draft = "." + folder_.own_stem + kDraftSuffix;
  const int fd = folder_.open(draft, O_RDWR | O_CREAT | O_TRUNC);
  if (fd < 0) return errno;
  OwnFile next(fd);
  mark_as_alive(fd);
  size_t end = ring.end_offset() + notes.size() + frames.size();
  int error = write_at(fd, notes, ring.end_offset());
  if (!error) error = write_at(fd, frames, end - frames.size());
  // So that steps can still be written when the disk is full.
  if (!error) error = posix_fallocate(fd, 0, ring.end_offset());
  if (!error) error = ring.copy_to(next, unsealed);

  std::unique_lock lock(file_mutex_);
  const std::string header = header_bytes_locked(), more = appended_meanwhile_.value_or("");
  if (!error) error = write_at(fd, more, end);
  if (!error) error = write_at(fd, header, 0);
  const int folder = folder_.descriptor();
  if (!error && renameat(folder, draft.c_str(), folder, name_.c_str()) != 0) error = errno;
  if (error) {
    unlinkat(folder, draft.c_str(), 0);
    lacks_something_ = true;
  } else {
    // The same number means that the old one was closed behind our back.
    next = std::exchange(file_, next);
    if (next.fd() == fd) next = OwnFile();
    saved_header_ = header;
    end_ = end_when_written_ = end + more.size();
    frames_appended_ = 0;
    lacks_something_ = false;
  }
  ring.keep_only(file_);
  lock.unlock();
  next.close();
  return error;
}

}  // namespace gpuprobe
