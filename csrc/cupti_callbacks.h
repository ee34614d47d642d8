#pragma once

#include <string>

#include "cupti_tracer.h"

namespace gpuprobe {

// Starts the flow of launches and graph events into the Recorder.
// Returns why it could not, or an empty string.
std::string subscribe_to_driver(CuptiTracer& tracer, bool memory_calls_too);

}  // namespace gpuprobe
