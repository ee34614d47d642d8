#include "history.h"

#include "thinning.h"

namespace gpuprobe {
namespace {

// These bound what a report has to read, however long the run.
constexpr size_t kMostSlices = 64;
constexpr size_t kMostCells = 16384;
constexpr size_t kMostExcerpts = 64;
constexpr size_t kShareForExcerpts = 3;

template <class Parts>
size_t bytes_in(const Parts& parts) {
  size_t bytes = 0;
  for (const auto& part : parts) bytes += part.frame.size();
  return bytes;
}

}  // namespace

History::KeptSlice::KeptSlice(const Slice& slice, const Texts& all_names)
    : head(slice.head), cells(slice.cells.size()) {
  const auto use = [&](uint32_t id) {
    if (const auto found = all_names.find(id); found != all_names.end()) names.insert(*found);
  };
  for (const Cell& cell : slice.cells) use(cell.key.reason);
  for (const Span& span : slice.slowest) use(span.range_name);
  frame = Frame(FrameType::Slice)
              .covering(head.first_step, head.end_step, head.start, head.end)
              .add(Section::SliceHead, std::vector{head})
              .add(Section::Cells, slice.cells)
              .add(Section::Bins, slice.bins)
              .add(Section::Spans, slice.slowest)
              .add(Section::Names, names)
              .compressed();
}

Slice History::KeptSlice::unpacked() const {
  const UnpackedFrame tables(frame);
  Slice slice;
  slice.head = head;
  slice.cells = tables.table<Cell>(Section::Cells);
  slice.bins = tables.table<Bin>(Section::Bins);
  slice.slowest = tables.table<Span>(Section::Spans);
  return slice;
}

std::string History::add_slice(const Slice& slice, const Texts& names) {
  return slices_.emplace_back(slice, names).frame;
}

std::string History::add_excerpt(int64_t first_serial, std::string frame) {
  excerpts_.push_back({first_serial, frame});
  return frame;
}

void History::shrink(size_t budget) {
  while (excerpts_.size() > kMostExcerpts ||
         (excerpts_.size() > 3 && bytes_in(excerpts_) > budget / kShareForExcerpts)) {
    // The first holds the first steps, and the second the first change.
    std::vector<int64_t> moments;
    for (size_t index = 1; index < excerpts_.size(); ++index) {
      moments.push_back(excerpts_[index].first_serial);
    }
    excerpts_.erase(excerpts_.begin() + 1 + least_missed(moments));
  }
  const auto is_too_large = [&] {
    size_t cells = 0;
    for (const KeptSlice& kept : slices_) cells += kept.cells;
    return slices_.size() > kMostSlices || cells > kMostCells ||
           bytes_in(slices_) + bytes_in(excerpts_) > budget;
  };
  while (is_too_large() && merge_two_slices()) {
  }
}

// Slices with lost spans between them are merged too: their cells then fall short of their steps.
bool History::merge_two_slices() {
  if (slices_.size() < 2) return false;
  std::vector<int64_t> borders;
  for (const KeptSlice& kept : slices_) borders.push_back(kept.head.first_serial);
  borders.push_back(slices_.back().head.end_serial);
  const auto later = slices_.begin() + least_missed(borders), earlier = later - 1;
  Slice merged = earlier->unpacked();
  merged.absorb(later->unpacked());
  earlier->names.insert(later->names.begin(), later->names.end());
  *earlier = KeptSlice(merged, earlier->names);
  slices_.erase(later);
  return true;
}

void History::append_frames_to(std::string& bytes) const {
  bytes.reserve(bytes.size() + bytes_in(slices_) + bytes_in(excerpts_));
  for (const KeptSlice& kept : slices_) bytes += kept.frame;
  for (const Excerpt& excerpt : excerpts_) bytes += excerpt.frame;
}

}  // namespace gpuprobe
