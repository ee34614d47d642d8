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

void History::KeptSlice::encode() {
  Texts used;
  const auto use = [&](uint32_t id) {
    if (const auto found = names.find(id); found != names.end()) used.insert(*found);
  };
  for (const Cell& cell : slice.cells) use(cell.key.reason);
  for (const Span& span : slice.slowest) use(span.range_name);
  names = std::move(used);
  const SliceHead& head = slice.head;
  frame = Frame(FrameType::Slice)
              .covering(head.first_step, head.end_step, head.start, head.end)
              .add(Section::SliceHead, std::vector{head})
              .add(Section::Cells, slice.cells)
              .add(Section::Bins, slice.bins)
              .add(Section::Spans, slice.slowest)
              .add(Section::Names, names)
              .compressed();
}

std::string History::add_slice(Slice slice, Texts names) {
  slices_.push_back({std::move(slice), std::move(names), ""});
  slices_.back().encode();
  return slices_.back().frame;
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
    for (const KeptSlice& kept : slices_) cells += kept.slice.cells.size();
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
  for (const KeptSlice& kept : slices_) borders.push_back(kept.slice.head.first_serial);
  borders.push_back(slices_.back().slice.head.end_serial);
  const auto later = slices_.begin() + least_missed(borders), earlier = later - 1;
  earlier->slice.absorb(later->slice);
  earlier->names.merge(later->names);
  earlier->encode();
  slices_.erase(later);
  return true;
}

std::string History::frames() const {
  std::string bytes;
  for (const KeptSlice& kept : slices_) bytes += kept.frame;
  for (const Excerpt& excerpt : excerpts_) bytes += excerpt.frame;
  return bytes;
}

}  // namespace gpuprobe
