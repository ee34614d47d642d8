#pragma once

#include <cupti.h>

#include <string>

namespace gpuprobe {

// Every CUPTI call passes through here. They are resolved at run time, so that one build serves
// CUDA 12 and 13 and uses the copy that the process already has.
struct CuptiLibrary {
  // Returns why it could not, or an empty string.
  std::string load();
  std::string describe(const char* call, CUptiResult result) const;

  std::string path;
  decltype(&cuptiSubscribe) subscribe;
  decltype(&cuptiUnsubscribe) unsubscribe;
  decltype(&cuptiEnableCallback) enable_callback;
  decltype(&cuptiGetCallbackName) get_callback_name;
  decltype(&cuptiGetVersion) get_version;
  decltype(&cuptiGetResultString) get_result_string;
  decltype(&cuptiGetTimestamp) get_timestamp;
  decltype(&cuptiGetDeviceId) get_device_id;
  decltype(&cuptiGetGraphNodeId) get_graph_node_id;  // may be null
  decltype(&cuptiActivityRegisterCallbacks) register_buffer_callbacks;
  decltype(&cuptiActivityEnable) enable_activity;
  decltype(&cuptiActivityDisable) disable_activity;
  decltype(&cuptiActivityFlushAll) flush_all;
  decltype(&cuptiActivityGetNextRecord) get_next_record;
  decltype(&cuptiActivityGetNumDroppedRecords) get_dropped_records;
};

}  // namespace gpuprobe
