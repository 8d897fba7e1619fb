// The CUDA driver API. Its header comes with the build's Triton, so no CUDA toolkit is needed.
#include <cuda.h>

#include "platform/driver.h"
#include "platform/library.h"
#include "spec/jobs.h"

namespace normfuse {
namespace {

class Cuda final : public Driver {
 public:
  Cuda() { NORMFUSE_CALL(cuInit, 0); }

  GpuFacts describe(int device) override {
    auto attribute = [&](CUdevice_attribute which) {
      int value = 0;
      NORMFUSE_CALL(cuDeviceGetAttribute, &value, which, device);
      return value;
    };
    int version = 0;
    NORMFUSE_CALL(cuDriverGetVersion, &version);
    const int capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                           attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    return {text("sm_", capability), attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT), 32,
            version / 1000};
  }

  // A library, unlike a module, serves every context, and may be loaded during graph capture.
  void* load_module(int device, const void* image) override {
    const Current current(*this, device);
    CUlibrary module = nullptr;
    NORMFUSE_CALL(cuLibraryLoadData, &module, image, nullptr, nullptr, 0, nullptr, nullptr, 0);
    return module;
  }

  void* find_kernel(int device, void* module, const char* name, unsigned shared_bytes) override {
    const Current current(*this, device);
    CUkernel kernel = nullptr;
    CUfunction function = nullptr;
    NORMFUSE_CALL(cuLibraryGetKernel, &kernel, static_cast<CUlibrary>(module), name);
    // Forces the lazy load now. Done at a launch, it can wait on a kernel that is waiting for us.
    NORMFUSE_CALL(cuKernelGetFunction, &function, kernel);
    if (shared_bytes > 48 << 10) {
      NORMFUSE_CALL(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    shared_bytes, kernel, device);
    }
    return kernel;
  }

  // Asked beforehand, since a graph takes any cluster and fails only once it is instantiated.
  int max_cluster(int device, void* stream, const Kernel& kernel) override {
    const Current current(*this, device);
    CUcontext context = nullptr;
    unsigned long long id = 0;
    check(context_of_(static_cast<CUstream>(stream), &context), "cuStreamGetCtx");
    check(id_of_(context, &id), "cuCtxGetId");
    // The query takes five times as long as those two. Our CTAs all fit an SM, so any kernel does.
    thread_local struct {
      unsigned long long id;
      int size;
    } last;
    if (last.size && last.id == id) return last.size;
    CUlaunchConfig config = {};
    config.gridDimX = kMaxCluster;
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
    config.blockDimX = kMaxThreads;
    config.hStream = static_cast<CUstream>(stream);
    int size = 0;
    NORMFUSE_CALL(cuOccupancyMaxPotentialClusterSize, &size,
                  static_cast<CUfunction>(kernel.function), &config);
    last = {id, size ? size : 1};
    return last.size;
  }

  void launch(int device, void* stream, const Kernel& kernel, const Launch& launch,
              const void* parameters, size_t bytes) override {
    const Current current(*this, device);
    CUlaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (launch.pdl) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      attributes[count++].value.programmaticStreamSerializationAllowed = 1;
    }
    if (launch.cluster > 1) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      attributes[count++].value.clusterDim = {launch.cluster, 1, 1};
    }
    CUlaunchConfig config = {};
    config.gridDimX = launch.grid[0];
    config.gridDimY = launch.grid[1];
    config.gridDimZ = launch.grid[2];
    config.blockDimX = launch.threads;
    config.blockDimY = config.blockDimZ = 1;
    config.sharedMemBytes = kernel.shared_bytes;
    config.hStream = static_cast<CUstream>(stream);
    config.attrs = attributes;
    config.numAttrs = count;
    void* packed[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, const_cast<void*>(parameters),
                      CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes, CU_LAUNCH_PARAM_END};
    check(launch_(&config, static_cast<CUfunction>(kernel.function), nullptr, packed),
          "cuLaunchKernelEx");
  }

  void zero(int device, void* stream, void* address, size_t bytes) override {
    const Current current(*this, device);
    NORMFUSE_CALL(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(address), 0, bytes,
                  static_cast<CUstream>(stream));
  }

 private:
  // Keeps the thread's context if it is on the right GPU, and else borrows that GPU's primary one.
  class Current {
   public:
    Current(Cuda& cuda, int device) : cuda_(cuda) {
      int now = -1;
      if (cuda.current_device_(&now) == CUDA_SUCCESS && now == device) return;
      cuda.push_primary_context(device);
      pushed_ = true;
    }
    ~Current() {
      CUcontext context;
      if (pushed_) cuda_.pop_(&context);
    }

   private:
    Cuda& cuda_;
    bool pushed_ = false;
  };

  void push_primary_context(int device) {
    CUcontext context = nullptr;
    // Never released: were this the last reference, the launch would die with the context.
    NORMFUSE_CALL(cuDevicePrimaryCtxRetain, &context, device);
    check(push_(context), "cuCtxPushCurrent");
  }

  void check(CUresult status, const char* call) const {
    if (status == CUDA_SUCCESS) return;
    const char* reason = nullptr;
    NORMFUSE_FIND(cuGetErrorString)(status, &reason);
    raise(kRuntimeError, call, " failed: ", reason ? reason : "unknown error", " (", status, ")");
  }

  const Library library_{"libcuda.so.1"};
  const decltype(&cuCtxGetDevice) current_device_ = NORMFUSE_FIND(cuCtxGetDevice);
  const decltype(&cuCtxPushCurrent) push_ = NORMFUSE_FIND(cuCtxPushCurrent);
  const decltype(&cuCtxPopCurrent) pop_ = NORMFUSE_FIND(cuCtxPopCurrent);
  const decltype(&cuStreamGetCtx) context_of_ = NORMFUSE_FIND(cuStreamGetCtx);
  const decltype(&cuCtxGetId) id_of_ = NORMFUSE_FIND(cuCtxGetId);
  const decltype(&cuLaunchKernelEx) launch_ = NORMFUSE_FIND(cuLaunchKernelEx);
};

}  // namespace

Driver& cuda_driver() {
  static Cuda driver;
  return driver;
}

}  // namespace normfuse
