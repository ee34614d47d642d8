#include "change_watch.h"

#include <algorithm>
#include <cmath>

#include "tally.h"

namespace gpuprobe {
namespace {

// As in gpuprobe/analysis/lapses.py. A long prefill may pass for steps of unknown kind.
constexpr int64_t kInARow = 5, kInARowOfUnknownKind = 50;
constexpr int64_t kInARowToTime = 20;
constexpr int64_t kSpansAroundAPath = 64;
constexpr int64_t kSpansBeforeAPeriod = 480, kSpansAfterAPeriod = 160;
constexpr double kNotable = 1.25;
constexpr size_t kNotableSteps = 120;
constexpr size_t kFirstPeriods = 15;
// The usual period follows the median by this much a step, as contexts grow and shrink.
constexpr double kDrift = 1.0002;

// Batches within an eighth of each other are alike.
int batch_class(const Span& step) {
  const int batch = std::max(step.requests, step.tokens);
  if (batch < 16) return batch;
  const int shift = 28 - __builtin_clz(batch);
  return 8 * shift + (batch >> shift);
}

}  // namespace

ChangeWatch::Notice ChangeWatch::see(const Span& step) {
  if (!decodes(step.kind)) return {};
  const Notice of_path = see_path(step);
  return of_path.spans_before || of_path.wants_timing ? of_path : see_period(step);
}

ChangeWatch::Notice ChangeWatch::see_path(const Span& step) {
  const Path path = step.path == Path::Unknown ? step.declared_path : step.path;
  if (path == Path::Unknown || path == Path::Empty) return {};
  steps_on_path_ = path == path_ ? steps_on_path_ + 1 : 1;
  path_ = path;
  const int64_t enough = step.kind == StepKind::Unknown ? kInARowOfUnknownKind : kInARow;
  Notice notice;
  if (steps_on_path_ >= enough && path != settled_path_) {
    if (settled_path_ != Path::Unknown) {
      notice = {enough + kSpansAroundAPath, kSpansAroundAPath, false};
    }
    settled_path_ = path;
  }
  if (steps_on_path_ >= std::max(enough, kInARowToTime) && path != timed_path_) {
    notice.wants_timing = timed_path_ != Path::Unknown;
    timed_path_ = path;
    forget_periods();
  }
  return notice;
}

ChangeWatch::Notice ChangeWatch::see_period(const Span& step) {
  if (!step.follows_on || step.traced != Cause::None) return {};
  Usual& usual = by_batch_[batch_class(step)];
  if (auto& first = usual.first_periods; first.size() < kFirstPeriods) {
    first.insert(std::upper_bound(first.begin(), first.end(), step.period), step.period);
    usual.period = double(first[first.size() / 2]);
    return {};
  }
  const double ratio = double(step.period) / usual.period;
  (slower_ <<= 1)[0] = ratio >= kNotable;
  (faster_ <<= 1)[0] = ratio <= 1 / kNotable;
  if (!slower_[0] && !faster_[0]) {
    usual.period *= ratio > 1 ? kDrift : 1 / kDrift;
    return {};
  }
  if (std::max(slower_.count(), faster_.count()) < kNotableSteps) return {};
  const bool is_slower = slower_[0];
  forget_periods();
  return {kSpansBeforeAPeriod, kSpansAfterAPeriod, is_slower};
}

void ChangeWatch::forget_periods() {
  by_batch_.clear();
  slower_.reset();
  faster_.reset();
}

}  // namespace gpuprobe
