// Stands in for libamdhip64.so, and hands each launch to a callback. It is compiled against HIP's
// own header, so its constants and signatures are the real ones.
// Device 0 is a gfx942, 1 is a gfx950, and 2 is a gfx90a, for which no build has images.
#include <elf.h>
#include <hip/hip_runtime_api.h>

#include <cstring>
#include <utility>

#include "mock_launch.h"

namespace {

struct Gpu {
  int minor;
  unsigned machine;  // the low byte of an image's e_flags
  unsigned shared_bytes;
};
constexpr Gpu kGpus[] = {{4, 0x4C, 64 << 10}, {5, 0x4F, 160 << 10}, {0, 0x3F, 64 << 10}};

int (*on_launch)(const Launch*);
thread_local int current;
thread_local hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;

}  // namespace

extern "C" void mock_on_launch(int (*callback)(const Launch*)) { on_launch = callback; }
extern "C" bool mock_capture_mode_is_global() { return capture_mode == hipStreamCaptureModeGlobal; }

const char* hipGetErrorString(hipError_t) { return "the mock refused"; }

hipError_t hipGetDevice(int* device) {
  *device = current;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  if (device > 2) return hipErrorInvalidDevice;
  current = device;
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
  if (device > 2) return hipErrorInvalidDevice;
  switch (attribute) {
    case hipDeviceAttributeComputeCapabilityMajor: *value = 9; break;
    case hipDeviceAttributeComputeCapabilityMinor: *value = kGpus[device].minor; break;
    case hipDeviceAttributeMultiprocessorCount: *value = 24; break;
    case hipDeviceAttributeWarpSize: *value = 64; break;
    default: return hipErrorInvalidValue;
  }
  return hipSuccess;
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return hipSuccess;
}

// Behaves as if a graph were always being captured.
hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  if (capture_mode != hipStreamCaptureModeRelaxed) return hipErrorStreamCaptureUnsupported;
  const Elf64_Ehdr& header = *static_cast<const Elf64_Ehdr*>(image);
  if (header.e_machine != EM_AMDGPU || (header.e_flags & 0xFF) != kGpus[current].machine)
    return hipErrorNoBinaryForGpu;
  *module = static_cast<hipModule_t>(const_cast<void*>(image));
  return hipSuccess;
}

// The handle is the name's own place in the image, which ends with its section headers.
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  const size_t bytes = reinterpret_cast<const Elf64_Ehdr*>(module)->e_shoff;
  *function = static_cast<hipFunction_t>(memmem(module, bytes, name, std::strlen(name) + 1));
  return *function ? hipSuccess : hipErrorNotFound;
}

hipError_t hipMemsetAsync(void* address, int value, size_t bytes, hipStream_t) {
  std::memset(address, value, bytes);
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z,
                                 unsigned threads, unsigned threads_y, unsigned threads_z,
                                 unsigned shared_bytes, hipStream_t stream, void** unpacked,
                                 void** extra) {
  const bool packed = !unpacked && extra[0] == HIP_LAUNCH_PARAM_BUFFER_POINTER &&
                      extra[2] == HIP_LAUNCH_PARAM_BUFFER_SIZE && extra[4] == HIP_LAUNCH_PARAM_END;
  const bool fits = x && y && z && threads_y * threads_z == 1 && threads <= 1024 &&
                    uint64_t{x} * threads <= UINT32_MAX &&
                    shared_bytes <= kGpus[current].shared_bytes;
  if (!packed || !fits) return hipErrorInvalidValue;
  const Launch launch = {reinterpret_cast<const char*>(function),
                         extra[1],
                         *static_cast<size_t*>(extra[3]),
                         stream,
                         {x, y, z},
                         threads,
                         shared_bytes,
                         1,
                         0,
                         current};
  return static_cast<hipError_t>(on_launch(&launch));
}
