#include "settings.h"

#include <cstdlib>

namespace gpuprobe {

std::string variable(const char* name) {
  const char* value = getenv(name);
  return value ? value : "";
}

uint64_t number_variable(const char* name) { return strtoull(variable(name).c_str(), nullptr, 10); }

std::string launcher_facts() {
  // RANK alone may number nodes; with LOCAL_RANK it numbers processes, as torchrun does.
  if (!getenv("LOCAL_RANK") || !getenv("RANK") || !getenv("WORLD_SIZE")) return "";
  return "{\"rank\":" + std::to_string(number_variable("RANK")) +
         ",\"world_size\":" + std::to_string(number_variable("WORLD_SIZE")) + "}";
}

Settings Settings::from_environment() {
  Settings settings;
  const std::string run = variable("GPUPROBE_RUN");
  if (!run.empty()) settings.folder = run + "/processes";
  const std::string timing = variable("GPUPROBE_TIMING");
  if (timing == "off") settings.timing = TimingMode::Off;
  if (timing == "full") settings.timing = TimingMode::Full;
  settings.record_budget = number_variable("GPUPROBE_RECORD_BUDGET");
  settings.size_cap = number_variable("GPUPROBE_MAX_BYTES");
  settings.steps_from_ranges = !variable("GPUPROBE_STEP").empty();
  return settings;
}

}  // namespace gpuprobe
