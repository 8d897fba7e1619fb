// A vendor's driver, opened at run time so that the object loads on a machine that has none.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <string>

namespace normfuse {

struct GpuFacts {
  std::string architecture;
  int sms, lanes;
  int driver_major = 0;  // the newest CUDA that an NVIDIA driver runs
};

struct Launch {
  unsigned grid[3];
  unsigned threads;
  unsigned cluster = 1;
  bool pdl = false;
};

struct Kernel {
  void* function;
  unsigned shared_bytes;
  std::string name;
};

// Each call makes `device` current for its own length only.
class Driver {
 public:
  virtual ~Driver() = default;
  virtual GpuFacts describe(int device) = 0;
  virtual void* load_module(int device, const void* image) = 0;
  virtual void* find_kernel(int device, void* module, const char* name, unsigned shared_bytes) = 0;
  // The most CTAs in a cluster on this stream. A green context may allow fewer than its GPU.
  virtual int max_cluster(int /*device*/, void* /*stream*/, const Kernel&) { return 1; }
  virtual void launch(int device, void* stream, const Kernel& kernel, const Launch& launch,
                      const void* parameters, size_t bytes) = 0;
  virtual void zero(int device, void* stream, void* address, size_t bytes) = 0;
};

Driver& cuda_driver();
Driver& hip_driver();

inline bool is_gpu(DLDevice device) {
  return device.device_type == kDLCUDA || device.device_type == kDLROCM;
}
inline Driver& driver_for(DLDevice device) {
  return device.device_type == kDLROCM ? hip_driver() : cuda_driver();
}

}  // namespace normfuse
