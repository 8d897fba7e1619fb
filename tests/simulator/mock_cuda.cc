// Stands in for libcuda.so.1, and hands each launch to a callback.
// Devices 0 and 1 are small Hoppers, and device 2 is an sm_75, for which no build has images.
// MOCK_SM_COUNT and MOCK_CAPABILITY, in the environment, make other GPUs of the first two.
// It is compiled against CUDA's own header, so its constants and signatures are the real ones.
#include <cuda.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "mock_launch.h"

namespace {

int (*on_launch)(const Launch*);
int loaded_images;
thread_local std::vector<int> contexts;

int setting(const char* name, int otherwise) {
  const char* given = std::getenv(name);
  return given ? std::atoi(given) : otherwise;
}

// The streams 0xC1 to 0xC7 stand for those of green contexts, with clusters of at most 1 to 7 CTAs.
int largest_cluster(CUstream stream) {
  const intptr_t size = reinterpret_cast<intptr_t>(stream) - 0xC0;
  return size > 0 && size < 8 ? size : 8;
}

}  // namespace

extern "C" {

void mock_on_launch(int (*callback)(const Launch*)) { on_launch = callback; }
int mock_loaded_images() { return loaded_images; }
int mock_current_device() { return contexts.empty() ? -1 : contexts.back(); }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) {
  *version = setting("MOCK_DRIVER_VERSION", 99000);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "the mock refused";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (device > 2) return CUDA_ERROR_INVALID_DEVICE;
  const int capability = device == 2 ? 75 : setting("MOCK_CAPABILITY", 90);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = setting("MOCK_SM_COUNT", 16); break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capability % 10; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return (*device = mock_current_device()) < 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

// A context's handle is its device's number, plus one.
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = reinterpret_cast<CUcontext>(intptr_t{device} + 1);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(reinterpret_cast<intptr_t>(context) - 1);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) {
  contexts.pop_back();
  return CUDA_SUCCESS;
}

// Streams with one limit on clusters share a context.
CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(intptr_t{largest_cluster(stream)});
  return contexts.empty() ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  *id = reinterpret_cast<intptr_t>(context);
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxPotentialClusterSize(int* size, CUfunction, const CUlaunchConfig* c) {
  *size = largest_cluster(c->hStream);
  return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  ++loaded_images;
  *library = static_cast<CUlibrary>(const_cast<void*>(image));
  return std::memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

// The handle is the name's own place in the image, which ends with its section headers.
CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  uint64_t section_headers;
  std::memcpy(&section_headers, reinterpret_cast<const char*>(library) + 40, 8);
  *kernel = static_cast<CUkernel>(memmem(library, section_headers, name, std::strlen(name) + 1));
  return *kernel ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  *function = reinterpret_cast<CUfunction>(kernel);
  return CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int bytes, CUkernel, CUdevice) {
  const bool fits =
      attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && bytes <= 227 << 10;
  return fits ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream) {
  std::memset(reinterpret_cast<void*>(address), value, bytes);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction kernel, void** unpacked,
                          void** extra) {
  if (unpacked || extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER ||
      extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE || extra[4] != CU_LAUNCH_PARAM_END) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  Launch launch = {reinterpret_cast<const char*>(kernel),
                   extra[1],
                   *static_cast<size_t*>(extra[3]),
                   c->hStream,
                   {c->gridDimX, c->gridDimY, c->gridDimZ},
                   c->blockDimX,
                   c->sharedMemBytes,
                   1,
                   0,
                   mock_current_device()};
  for (unsigned i = 0; i < c->numAttrs; ++i) {
    const CUlaunchAttribute& attribute = c->attrs[i];
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      launch.cluster = attribute.value.clusterDim.x;
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      launch.pdl = attribute.value.programmaticStreamSerializationAllowed;
  }
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  const bool fits = c->gridDimX && c->gridDimY && c->gridDimZ && c->gridDimY < 65536 &&
                    c->blockDimX <= 512 && c->blockDimY * c->blockDimZ == 1;
  if (!fits || launch.cluster > 8 || c->gridDimX % launch.cluster) return CUDA_ERROR_INVALID_VALUE;
  if (int(launch.cluster) > largest_cluster(c->hStream)) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  return on_launch ? static_cast<CUresult>(on_launch(&launch)) : CUDA_SUCCESS;
}
}
