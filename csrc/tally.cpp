#include "tally.h"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "kernels.h"

namespace gpuprobe {
namespace {

// As MAX_KERNELS_PER_UNSIZED_GRAPH in gpuprobe/analysis/requirement.py.
constexpr uint64_t kMostKernelsPerUnsizedGraph = 200;
constexpr size_t kSlowestOfEachKind = 16;
// Beyond this, as under speculation with drafts of any length, tokens stop telling steps apart.
constexpr size_t kMostCellsByTokens = 2048;
constexpr int64_t kLargestExactCount = 4096;
// 64 bins to a doubling: a bin's middle is within 0.8% of all that it holds.
constexpr int kBinBits = 6;

int64_t binned(int64_t value) {
  const int shift = 63 - __builtin_clzll(value | 1) - kBinBits;
  return shift > 0 ? (value >> shift << shift) + (int64_t(1) << (shift - 1)) : value;
}

int64_t binned_count(int64_t count) { return count <= kLargestExactCount ? count : binned(count); }

Path path_of(const Counts& counts) {
  const uint64_t in_graphs = counts.replayed.kernels, whole = in_graphs + counts.loose.kernels;
  if (!counts.graph_launches) return counts.loose.kernels ? Path::Eager : Path::Empty;
  if (counts.unsized_graph_launches || !whole) return Path::Graph;
  if (2 * uint64_t(counts.largest_graph_kernels) >= whole) return Path::Full;
  return 2 * in_graphs >= whole ? Path::Piecewise : Path::Partial;
}

bool is_doubtful(Path path, const Counts& counts) {
  return path == Path::Graph &&
         counts.loose.kernels > kMostKernelsPerUnsizedGraph * counts.graph_launches;
}

Launches launches_of(const Span& span) {
  Launches launches{};
  launches.sized = !span.target.unsized_graph_launches && !span.draft.unsized_graph_launches;
  for (const Counts* counts : {&span.target, &span.draft}) {
    sum_into(launches.contents, counts->loose);
    sum_into(launches.contents, counts->replayed);
    launches.graphs += counts->graph_launches;
    launches.kernels += counts->loose.kernels;
    launches.collectives_in_graphs += counts->replayed.collectives;
  }
  launches.draft_graphs = span.draft.graph_launches;
  launches.draft_kernels = span.draft.loose.kernels;
  return launches;
}

Cell cell_of(const Span& step, const Launches& launches) {
  Cell cell{};
  CellKey& key = cell.key;
  key.kind = step.kind;
  key.path = step.path;
  key.draft_path = step.draft_path;
  key.declared_path = step.declared_path;
  key.drafted = step.drafted;
  key.doubtful = step.doubtful;
  key.request_waiting = step.kind == StepKind::Prefill && step.request_waiting == 1;
  key.reason = step.reason;
  key.requests = int32_t(binned_count(step.requests));
  key.tokens = decodes(step.kind) ? step.tokens : -1;
  key.padded_tokens = decodes(step.kind) ? step.padded_tokens : -1;
  cell.steps = cell.votes = 1;
  cell.first_step = cell.last_step = step.number;
  cell.steps_with_time = step.follows_on;
  cell.time = step.follows_on ? step.period : 0;
  cell.durations = duration_of(step);
  cell.least_tokens = cell.most_tokens = step.tokens;
  cell.launches = launches;
  return cell;
}

void add(Cell& cell, const Cell& more) {
  cell.steps += more.steps;
  cell.first_step = std::min(cell.first_step, more.first_step);
  cell.last_step = std::max(cell.last_step, more.last_step);
  cell.steps_with_time += more.steps_with_time;
  cell.time += more.time;
  cell.durations += more.durations;
  cell.least_tokens = std::min(cell.least_tokens, more.least_tokens);
  cell.most_tokens = std::max(cell.most_tokens, more.most_tokens);
  // Boyer and Moore's majority vote.
  const bool agree = memcmp(&cell.launches, &more.launches, sizeof(Launches)) == 0;
  cell.votes += agree ? more.votes : -more.votes;
  if (cell.votes < 0) cell.launches = more.launches, cell.votes = -cell.votes;
}

void add(Bin& bin, const Bin& more) { bin.steps += more.steps; }

bool before(const Cell& a, const Cell& b) { return memcmp(&a.key, &b.key, sizeof(CellKey)) < 0; }

bool before(const Bin& a, const Bin& b) {
  return std::tie(a.kind, a.measure, a.value) < std::tie(b.kind, b.measure, b.value);
}

// Most steps are like the one before, which spares sorting them.
template <class Record>
void append(std::vector<Record>& records, const Record& next) {
  if (records.empty() || before(records.back(), next) || before(next, records.back())) {
    return records.push_back(next);
  }
  add(records.back(), next);
}

template <class Record>
void join_equals(std::vector<Record>& records) {
  std::stable_sort(records.begin(), records.end(),
                   [](const Record& a, const Record& b) { return before(a, b); });
  std::vector<Record> joined;
  for (const Record& record : records) append(joined, record);
  records = std::move(joined);
  records.shrink_to_fit();
}

std::vector<Span> slowest_of(const Span* spans, size_t count) {
  std::vector<const Span*> kept;
  for (uint8_t kind = 0; kind < uint8_t(StepKind::Empty); ++kind) {
    const size_t first = kept.size();
    for (const Span* span = spans; span < spans + count; ++span) {
      if (span->is_step && span->kind == StepKind(kind)) kept.push_back(span);
    }
    const size_t end = std::min(kept.size(), first + kSlowestOfEachKind);
    std::partial_sort(kept.begin() + first, kept.begin() + end, kept.end(),
                      [](auto* a, auto* b) { return duration_of(*a) > duration_of(*b); });
    kept.resize(end);
  }
  std::sort(kept.begin(), kept.end());
  std::vector<Span> slowest;
  slowest.reserve(kept.size());
  for (const Span* span : kept) slowest.push_back(*span);
  return slowest;
}

}  // namespace

void find_paths(Span& step, bool watched) {
  step.path = watched ? path_of(step.target) : Path::Unknown;
  step.draft_path = watched && step.drafted ? path_of(step.draft) : Path::Unknown;
  step.doubtful =
      is_doubtful(step.path, step.target) + 2 * is_doubtful(step.draft_path, step.draft);
}

void settle(Span& step, const Span& next) {
  const bool assumed = next.kind != StepKind::Prefill && next.kind != StepKind::Empty;
  step.period = next.start - step.start;
  step.follows_on = next.request_waiting < 0 ? assumed : next.request_waiting == 1;
}

Slice::Slice(const Span* spans, size_t count, bool by_tokens) {
  const Span& last = spans[count - 1];
  head.first_serial = spans->serial;
  head.end_serial = last.serial + 1;
  head.first_step = spans->number;
  head.end_step = last.number + last.is_step;
  head.start = std::find_if(spans, &last, [](const Span& span) { return span.is_step; })->start;
  head.end = std::max(last.start, last.end);
  head.by_tokens = by_tokens;
  std::vector<Bin> by_measure[size_t(Measure::Count)];
  for (const Span* span = spans; span <= &last; ++span) {
    const Launches launches = launches_of(*span);
    head.graph_launches += launches.graphs;
    head.kernel_launches += launches.kernels;
    head.captured_launches += span->target.captured_launches + span->draft.captured_launches;
    if (!span->is_step) continue;
    append(cells, cell_of(*span, launches));
    const auto count_in = [&](Measure measure, int64_t value, int64_t (*round)(int64_t)) {
      if (value < 0) return;
      append(by_measure[size_t(measure)], Bin{uint32_t(span->kind), measure, round(value), 1});
    };
    count_in(Measure::Period, span->period, binned);
    count_in(Measure::Duration, duration_of(*span), binned);
    count_in(Measure::Tokens, span->tokens, binned);
    count_in(Measure::PaddedTokens, span->padded_tokens, binned);
    if (span->path == Path::Unknown) continue;
    head.graph_launches_in_steps += launches.graphs;
    head.kernel_launches_in_steps += launches.kernels;
    count_in(Measure::GraphLaunches, launches.graphs, binned_count);
    count_in(Measure::KernelLaunches, launches.kernels, binned_count);
  }
  for (const auto& some : by_measure) bins.insert(bins.end(), some.begin(), some.end());
  slowest = slowest_of(spans, count);
  combine();
}

void Slice::absorb(const Slice& later) {
  if (head.first_step == head.end_step) head.start = later.head.start;
  head.end_serial = later.head.end_serial;
  head.end_step = later.head.end_step;
  head.end = later.head.end;
  head.graph_launches += later.head.graph_launches;
  head.kernel_launches += later.head.kernel_launches;
  head.captured_launches += later.head.captured_launches;
  head.graph_launches_in_steps += later.head.graph_launches_in_steps;
  head.kernel_launches_in_steps += later.head.kernel_launches_in_steps;
  head.by_tokens &= later.head.by_tokens;
  cells.insert(cells.end(), later.cells.begin(), later.cells.end());
  bins.insert(bins.end(), later.bins.begin(), later.bins.end());
  slowest.insert(slowest.end(), later.slowest.begin(), later.slowest.end());
  slowest = slowest_of(slowest.data(), slowest.size());
  combine();
  if (head.by_tokens && cells.size() > kMostCellsByTokens) {
    head.by_tokens = false;
    combine();
  }
}

void Slice::combine() {
  if (!head.by_tokens) {
    for (Cell& cell : cells) cell.key.tokens = cell.key.padded_tokens = -1;
  }
  join_equals(cells);
  join_equals(bins);
}

}  // namespace gpuprobe

// For readers, so that spans are summed up in one way only. There must be room for a cell, and a
// bin of each measure, for every span. Returns false if memory ran out.
extern "C" __attribute__((visibility("default"))) bool gpuprobe_tally(
    const gpuprobe::Span* spans, size_t count, bool by_tokens, gpuprobe::SliceHead* head,
    gpuprobe::Cell* cells, gpuprobe::Bin* bins, size_t* cells_and_bins) noexcept try {
  const gpuprobe::Slice slice(spans, count, by_tokens);
  *head = slice.head;
  cells_and_bins[0] = std::copy(slice.cells.begin(), slice.cells.end(), cells) - cells;
  cells_and_bins[1] = std::copy(slice.bins.begin(), slice.bins.end(), bins) - bins;
  return true;
} catch (...) {
  return false;
}
