#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "format.h"

namespace gpuprobe {

// Fills in what an engine's label says of its step, as gpuprobe/engines/*/labels.py read it,
// since slices count by kind and batch. Returns whether the name is such a label.
bool read_label(const std::string& name, Span& step);

// A range that holds a draft model's part of a step.
struct DraftRange {
  bool leads;     // It begins the step, and the target's label follows. Otherwise it ends one.
  bool is_label;  // A label owns the calls until the next one, and a stage only those inside it.
};

std::optional<DraftRange> read_draft_range(std::string_view name);

}  // namespace gpuprobe
