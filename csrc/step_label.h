#pragma once

#include <string>

#include "format.h"

namespace gpuprobe {

// Fills in what an engine's label says of its step, as gpuprobe/analysis/labels.py reads it, since
// slices count by kind and batch. Returns whether the name is such a label.
bool read_label(const std::string& name, Span& step);

}  // namespace gpuprobe
