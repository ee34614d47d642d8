#include "keeper.h"

#include <algorithm>
#include <utility>

namespace gpuprobe {
namespace {

using namespace std::chrono_literals;

constexpr size_t kRecentSpans = 768;
constexpr int64_t kFirstSpans = 128;
// What timing costs is measured against these.
constexpr int64_t kSpansAroundAWindow = 24;
constexpr size_t kMostHistoryBytes = 2 << 20, kShareOfCapForHistories = 8;
constexpr auto kBetweenAttempts = 500ms;

}  // namespace

Keeper::Keeper(Folder& folder, Clock& clock, Log& log, Graphs& graphs, TimedWork& work,
               Timing& timing)
    : folder_(folder), clock_(clock), log_(log), graphs_(graphs), work_(work), timing_(timing) {}

void Keeper::catch_up(bool is_last) {
  // In this order, so that the window of each of these spans has its file.
  const std::vector<Span> spans = log_.ring.take();
  store_notes(is_last);
  store_timing();
  for (const Span& span : spans) take(span);
  store_window_spans();
  if (is_last) next_attempt_ = {};
  mend_or_compact();
  requests_.poll();
  log_.set_progress(timing_.progress());
  log_.set_alive(clock_.steady_now(), is_last);
  log_.save_header();
}

void Keeper::store_timing() {
  for (const TimedWork::Batch& batch : work_.take()) {
    if (!files_.add_timing(batch, timing_.progress().working_steps)) {
      log_.lose(Loss::TimingUnstored, batch.calls.size() + batch.operations.size());
    }
  }
}

void Keeper::take(const Span& span) {
  const size_t stretch = log_.ring.stretch();
  if (span.is_step && settled_ < unsealed_.size()) {
    if (Span& last = unsealed_[settled_]; last.number + 1 == span.number) settle(last, span);
    settle_until(unsealed_.size());
  }
  unsealed_.push_back(span);
  // A program may go on launching long after its last step.
  if (!unsealed_[settled_].is_step || unsealed_.size() - settled_ > stretch) {
    settle_until(unsealed_.size());
  }
  while (settled_ >= stretch) seal(stretch);
}

void Keeper::settle_until(size_t count) {
  for (; settled_ < count; ++settled_) {
    unsealed_[settled_].checksum = 0;
    consider(unsealed_[settled_]);
  }
}

// Whether the span is to outlast its neighbours.
void Keeper::consider(const Span& span) {
  if (recent_.size() == kRecentSpans) recent_.pop_front();
  recent_.push_back(span);
  if (span.is_step) {
    const ChangeWatch::Notice notice = changes_.see(span);
    if (notice.wants_timing) requests_.time_a_change();
    if (span.number == 0) keep_excerpt({span.serial, span.serial + kFirstSpans});
    if (notice.spans_before) {
      keep_excerpt({span.serial - notice.spans_before, span.serial + notice.spans_after});
    }
  }
  if (excerpt_ && span.serial + 1 >= excerpt_->end_serial) {
    const auto is_inside = [&](const Span& s) { return s.serial >= excerpt_->first_serial; };
    const std::vector<Span> kept(std::find_if(recent_.begin(), recent_.end(), is_inside),
                                 recent_.end());
    log_.append(history_.add_excerpt(kept[0].serial, frame_of(kept)));
    excerpted_until_ = span.serial + 1;
    excerpt_.reset();
  }

  if (span.window && span.window != window_) {
    store_window_spans();
    window_ = span.window;
    const size_t before = std::min<size_t>(recent_.size() - 1, kSpansAroundAWindow);
    window_spans_.assign(recent_.end() - 1 - before, recent_.end() - 1);
  }
  if (span.window) window_spans_until_ = span.serial + 1 + kSpansAroundAWindow;
  if (span.serial < window_spans_until_) window_spans_.push_back(span);
}

void Keeper::keep_excerpt(Excerpt wanted) {
  if (!excerpt_) excerpt_ = {std::max(wanted.first_serial, excerpted_until_), 0};
  const int64_t furthest = excerpt_->first_serial + int64_t(kRecentSpans);
  excerpt_->end_serial = std::min(std::max(excerpt_->end_serial, wanted.end_serial), furthest);
}

void Keeper::store_window_spans() {
  // The ring still has them, so a window's are written together if they are few.
  const bool is_whole = recent_.empty() || recent_.back().serial + 1 >= window_spans_until_ ||
                        recent_.back().window > window_;
  if (window_spans_.empty() || !(is_whole || window_spans_[0].serial < sealed_until_)) return;
  files_.add_to_window(window_, frame_of(window_spans_));
  window_spans_.clear();
}

std::string Keeper::frame_of(const std::vector<Span>& spans) {
  int64_t longest = 0;
  for (const Span& span : spans) longest = std::max(longest, span.is_step * duration_of(span));
  const Span& last = spans.back();
  return Frame(FrameType::Spans)
      .covering(spans[0].number, last.number + last.is_step, spans[0].start, last.end, longest)
      .add(Section::Spans, spans)
      .add(Section::Names, log_.names_in(spans))
      .compressed();
}

// The ring keeps the spans until their slice is on disk, so a kill at any point loses none.
void Keeper::seal(size_t count) {
  const std::vector<Span> spans(unsealed_.begin(), unsealed_.begin() + count);
  files_.add_steps(spans, frame_of(spans));
  const std::string slice =
      history_.add_slice(Slice(spans.data(), count, true), log_.names_in(spans));
  unsealed_.erase(unsealed_.begin(), unsealed_.begin() + count);
  settled_ -= count;
  sealed_until_ = spans.back().serial + 1;
  if (log_.append(slice) && log_.is_whole()) log_.ring.release_until(sealed_until_);
  history_.shrink(history_budget());
  log_.forget_names_before(std::min(sealed_until_, recent_.front().serial));
}

size_t Keeper::history_budget() const {
  const uint64_t share = folder_.cap() / kShareOfCapForHistories / folder_.living_processes();
  return std::min<uint64_t>({kMostHistoryBytes, share, file_size_limit() / 8});
}

void Keeper::store_notes(bool is_last) {
  const Graphs::Tables graphs = graphs_.take_changes(is_last);
  folder_.clock_offset = clock_.offset();
  std::vector<ClockStep> steps = clock_.steps();
  const int64_t last = steps.empty() ? 0 : steps.back().time;
  if (std::exchange(last_clock_step_, last) == last) steps.clear();
  if (graphs.graphs.empty() && graphs.captures.empty() && steps.empty()) return;
  log_.append(Frame(FrameType::Notes)
                  .add(Section::Graphs, graphs.graphs)
                  .add(Section::Captures, graphs.captures)
                  .add(Section::ClockSteps, steps)
                  .compressed());
}

void Keeper::mend_or_compact() {
  const bool is_whole = log_.is_whole();
  if (is_whole && !log_.has_grown_by(history_budget() / 2)) return;
  const auto now = std::chrono::steady_clock::now();
  if (now < next_attempt_) return;
  const Graphs::Tables graphs = graphs_.all();
  std::string frames = Frame(FrameType::Notes)
                           .add(Section::Graphs, graphs.graphs)
                           .add(Section::Captures, graphs.captures)
                           .add(Section::ClockSteps, clock_.steps())
                           .compressed();
  history_.append_frames_to(frames);
  if (log_.rewrite(frames, unsealed_)) {
    return log_.ring.release_until(sealed_until_);
  }
  // The counts are safe in memory, and are written when that can be done again.
  next_attempt_ = now + kBetweenAttempts;
  log_.ring.give_up_waiting();
}

}  // namespace gpuprobe
