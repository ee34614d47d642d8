#include "ring.h"

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <utility>

#include "frames.h"

namespace gpuprobe {
namespace {

using namespace std::chrono_literals;

constexpr off_t kMark = 0x67707233;
// Only steps that come faster than they can be sealed ever wait, and only once for a keeper that
// has stopped.
constexpr auto kPatience = 1000ms;
constexpr size_t kMostUntaken = 32768;

}  // namespace

OwnFile::OwnFile(int fd) : fd_(fd) { lseek(fd, kMark + fd, SEEK_SET); }

int OwnFile::fd() const { return fd_ >= 0 && lseek(fd_, 0, SEEK_CUR) == kMark + fd_ ? fd_ : -1; }

void OwnFile::close() {
  if (fd() >= 0) ::close(fd_);
  fd_ = -1;
}

Ring::Ring(uint32_t slots, std::function<void()> wake_keeper)
    : slots_(slots), wake_keeper_(std::move(wake_keeper)) {}

// A slot never crosses a page, so a kill cannot leave half of one.
bool Ring::write_slot(const OwnFile& file, const Span& span) const {
  static_assert(kRingOffset % sizeof(Span) == 0 && 4096 % sizeof(Span) == 0);
  const off_t offset = kRingOffset + (span.serial & (slots_ - 1)) * sizeof(Span);
  return pwrite(file.fd(), &span, sizeof(span), offset) == sizeof(span);
}

void Ring::write(Span span, bool final) {
  span.checksum = checksum_of(span);
  std::unique_lock lock(mutex_);
  if (!has_room_locked(span.serial)) {
    wake_keeper_();
    if (!released_.wait(lock, kPatience, [&] { return has_room_locked(span.serial); })) {
      may_wait_ = false;
    }
  }
  const bool is_same = unfinished_ && unfinished_->checksum == span.checksum;
  if (!is_same && !(write_slot(file_, span) & (!next_file_ || write_slot(*next_file_, span)))) {
    if (!missed_.exchange(true)) wake_keeper_();
  }
  begun_.store(span.serial + 1, std::memory_order_release);
  if (!final) {
    unfinished_ = span;
    return;
  }
  unfinished_.reset();
  if (final_.size() < kMostUntaken) {
    final_.push_back(span);
  } else {
    lost_ += 1;
  }
  lock.unlock();
  // A little after a stretch's end, since a step is settled by the next.
  if (span.serial >= stretch() && (span.serial & (stretch() - 1)) == 2) wake_keeper_();
}

bool Ring::has_room_for(int64_t serial) {
  std::lock_guard lock(mutex_);
  return has_room_locked(serial);
}

std::vector<Span> Ring::take() {
  std::vector<Span> spare;
  spare.reserve(stretch() + stretch() / 2);
  std::lock_guard lock(mutex_);
  return std::exchange(final_, std::move(spare));
}

void Ring::release_until(int64_t serial) {
  std::lock_guard lock(mutex_);
  if (serial <= released_until_) return;
  released_until_ = serial;
  may_wait_ = true;
  released_.notify();
}

void Ring::give_up_waiting() {
  std::lock_guard lock(mutex_);
  may_wait_ = false;
  released_.notify();
}

int Ring::copy_to(OwnFile next, const std::vector<Span>& taken) {
  bool written = true;
  for (Span span : taken) {
    span.checksum = checksum_of(span);
    written &= write_slot(next, span);
  }
  std::lock_guard lock(mutex_);
  for (const Span& span : final_) written &= write_slot(next, span);
  if (unfinished_) written &= write_slot(next, *unfinished_);
  if (!written) return errno ? errno : EIO;
  next_file_ = next;
  missed_ = false;
  return 0;
}

void Ring::keep_only(OwnFile file) {
  std::lock_guard lock(mutex_);
  file_ = file;
  next_file_.reset();
}

}  // namespace gpuprobe
