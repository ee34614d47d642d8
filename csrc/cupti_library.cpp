#include "cupti_library.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <vector>

namespace gpuprobe {
namespace {

std::vector<std::string> loaded_libraries() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* found) {
        // An exception would leave the loader's lock held.
        try {
          static_cast<std::vector<std::string>*>(found)->emplace_back(info->dlpi_name);
        } catch (...) {
          return 1;
        }
        return 0;
      },
      &paths);
  return paths;
}

// The path of a loaded library whose file name begins with `prefix`, or an empty string.
std::string loaded_library(const char* prefix) {
  for (const std::string& path : loaded_libraries()) {
    if (path.compare(path.rfind('/') + 1, strlen(prefix), prefix) == 0) return path;
  }
  return "";
}

// CuPy loads neither libcudart nor libcupti. A torch beside it would load this same wheel.
void add_wheels_beside_cupy(std::vector<std::string>& folders) {
  for (const std::string& path : loaded_libraries()) {
    if (const size_t package = path.rfind("/cupy_backends/"); package != std::string::npos) {
      const std::string wheels = path.substr(0, package) + "/nvidia";
      folders.insert(folders.end(), {wheels + "/cu13/lib", wheels + "/cuda_cupti/lib"});
      return;
    }
  }
}

std::vector<std::string> folders_that_may_hold_cupti() {
  std::vector<std::string> folders;
  const std::string runtime = loaded_library("libcudart.so");
  if (!runtime.empty()) {
    const std::string folder = runtime.substr(0, runtime.rfind('/'));
    folders = {folder, folder + "/../../cuda_cupti/lib"};
  }
  add_wheels_beside_cupy(folders);
  // A Python process may import torch later, which would bind to a foreign copy by its soname.
  if (dlsym(RTLD_DEFAULT, "Py_IsInitialized")) return folders;
  const char* home = getenv("CUDA_HOME");
  const std::string toolkit = home ? home : "/usr/local/cuda";
  folders.insert(folders.end(), {toolkit + "/lib64", toolkit + "/extras/CUPTI/lib64"});
  return folders;
}

std::string find_cupti() {
  const char* chosen = getenv("GPUPROBE_CUPTI_LIBRARY");
  if (chosen && *chosen) return chosen;
  // Wheels add a hash to the name: libcupti-1a2b3c.so.12.
  for (const char* prefix : {"libcupti.so", "libcupti-"}) {
    if (std::string loaded = loaded_library(prefix); !loaded.empty()) return loaded;
  }
  for (const std::string& folder : folders_that_may_hold_cupti()) {
    for (const char* name : {"/libcupti.so.13", "/libcupti.so.12"}) {
      if (access((folder + name).c_str(), R_OK) == 0) return folder + name;
    }
  }
  return "";
}

const char* advice_for(CUptiResult result) {
  switch (result) {
    case CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED:
      return " Another profiler or debugger holds CUPTI; run without it.";
    case CUPTI_ERROR_NOT_INITIALIZED:
    case CUPTI_ERROR_UNKNOWN:
      return " There may be no usable GPU, or the driver is older than this CUPTI.";
    case CUPTI_ERROR_INVALID_DEVICE:
      return " This CUPTI may be older than the GPU; set GPUPROBE_CUPTI_LIBRARY to a newer one.";
    case CUPTI_ERROR_INVALID_PARAMETER:
      return " This CUPTI may be too old; use the one of CUDA 12 or 13.";
    default:
      return "";
  }
}

}  // namespace

std::string CuptiLibrary::load() {
  path = find_cupti();
  if (path.empty()) {
    return "The process had not loaded libcupti and none was found; set GPUPROBE_CUPTI_LIBRARY "
           "to the one that matches its CUDA version.";
  }
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    return std::string("libcupti did not load (") + dlerror() + "); check GPUPROBE_CUPTI_LIBRARY.";
  }
  std::string missing;
  const auto resolve = [&](auto& function, const char* name) {
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(library, name));
    if (!function && missing.empty()) missing = name;
  };
  resolve(subscribe, "cuptiSubscribe");
  resolve(unsubscribe, "cuptiUnsubscribe");
  resolve(enable_callback, "cuptiEnableCallback");
  resolve(get_callback_name, "cuptiGetCallbackName");
  resolve(get_version, "cuptiGetVersion");
  resolve(get_result_string, "cuptiGetResultString");
  resolve(get_timestamp, "cuptiGetTimestamp");
  resolve(get_device_id, "cuptiGetDeviceId");
  resolve(register_buffer_callbacks, "cuptiActivityRegisterCallbacks");
  resolve(enable_activity, "cuptiActivityEnable");
  resolve(disable_activity, "cuptiActivityDisable");
  resolve(flush_all, "cuptiActivityFlushAll");
  resolve(get_next_record, "cuptiActivityGetNextRecord");
  resolve(get_dropped_records, "cuptiActivityGetNumDroppedRecords");
  get_graph_node_id = decltype(get_graph_node_id)(dlsym(library, "cuptiGetGraphNodeId"));
  return missing.empty() ? "" : path + " lacks " + missing + "; use the CUPTI of CUDA 12 or 13.";
}

std::string CuptiLibrary::describe(const char* call, CUptiResult result) const {
  // Without a device, CUPTI 13.3 and later leave the name null.
  const char* name = nullptr;
  get_result_string(result, &name);
  return std::string(call) + " returned " + std::to_string(int(result)) +
         (name ? std::string(" (") + name + ")" : "") + "." + advice_for(result);
}

}  // namespace gpuprobe
