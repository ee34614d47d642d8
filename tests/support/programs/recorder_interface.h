// What these programs call of csrc/interface.cpp.
#pragma once

#include <cstdint>

struct Decision {
  int32_t path, padded_tokens, tokens;
  char reason[32];
};

extern "C" {
bool gpuprobe_step_begin(const int32_t (&kind_requests_tokens_waiting)[4]);
void gpuprobe_step_decide(const Decision&);
void gpuprobe_step_context(const int64_t& tokens);
void gpuprobe_mark_begin(int32_t layer, int32_t operator_);
void gpuprobe_mark_end();
void gpuprobe_collective_begin(const int64_t (&numbers)[4]);
void gpuprobe_collective_end();
void gpuprobe_draft_begin();
void gpuprobe_draft_end();
void gpuprobe_step_end();
void gpuprobe_facts(const char* json);
void gpuprobe_step_aside(const char* profiler);
}
