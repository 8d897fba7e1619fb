// The CUDA driver API, declared here so that the host code builds with no CUDA toolkit.
#include "platform/driver.h"
#include "platform/library.h"

namespace normfuse {
namespace {

constexpr int kSmCount = 16, kMajor = 75, kMinor = 76;     // CUdevice_attribute
constexpr int kMaxDynamicShared = 8;                       // CUfunction_attribute
constexpr int kClusterShape = 4, kProgrammaticLaunch = 6;  // CUlaunchAttributeID

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

class Cuda final : public Driver {
 public:
  Cuda() { check(library_.find<unsigned>("cuInit")(0), "cuInit"); }

  GpuFacts describe(int device) override {
    auto attribute = [&](int which) {
      int value = 0;
      check(library_.find<int*, int, int>("cuDeviceGetAttribute")(&value, which, device),
            "cuDeviceGetAttribute");
      return value;
    };
    int version = 0;
    check(library_.find<int*>("cuDriverGetVersion")(&version), "cuDriverGetVersion");
    const int capability = 10 * attribute(kMajor) + attribute(kMinor);
    return {text("sm_", capability), attribute(kSmCount), 32,
            capability >= 90,        capability >= 89,    false,
            version / 1000};
  }

  // A library, unlike a module, serves every context, and may be loaded during graph capture.
  void* load_module(int device, const void* image) override {
    const Current current(*this, device);
    void* module = nullptr;
    auto load = library_.find<void**, const void*, void*, void*, unsigned, void*, void*, unsigned>(
        "cuLibraryLoadData");
    check(load(&module, image, nullptr, nullptr, 0, nullptr, nullptr, 0), "cuLibraryLoadData");
    return module;
  }

  Kernel find_kernel(int device, void* module, const char* name, unsigned shared_bytes) override {
    const Current current(*this, device);
    void *kernel = nullptr, *function = nullptr;
    check(library_.find<void**, void*, const char*>("cuLibraryGetKernel")(&kernel, module, name),
          "cuLibraryGetKernel");
    // Forces the lazy load now. Done at a launch, it can wait on a kernel that is waiting for us.
    check(library_.find<void**, void*>("cuKernelGetFunction")(&function, kernel),
          "cuKernelGetFunction");
    if (shared_bytes > 48 << 10) {
      auto set = library_.find<int, int, void*, int>("cuKernelSetAttribute");
      check(set(kMaxDynamicShared, shared_bytes, kernel, device), "cuKernelSetAttribute");
    }
    return {kernel, shared_bytes};
  }

  void launch(int device, void* stream, Kernel kernel, const Launch& launch, const void* parameters,
              size_t bytes) override {
    const Current current(*this, device);
    LaunchAttribute attributes[2];
    unsigned count = 0;
    if (launch.pdl) attributes[count++] = {kProgrammaticLaunch, {1}};
    if (launch.cluster > 1) attributes[count++] = {kClusterShape, {launch.cluster, 1, 1}};
    const LaunchConfig config = {{launch.grid[0], launch.grid[1], launch.grid[2]},
                                 {launch.threads, 1, 1},
                                 kernel.shared_bytes,
                                 stream,
                                 attributes,
                                 count};
    void* packed[] = {reinterpret_cast<void*>(1), const_cast<void*>(parameters),
                      reinterpret_cast<void*>(2), &bytes, nullptr};
    check(launch_(&config, kernel.function, nullptr, packed), "cuLaunchKernelEx");
  }

  void zero(int device, void* stream, void* address, size_t bytes) override {
    const Current current(*this, device);
    check(library_.find<void*, unsigned char, size_t, void*>("cuMemsetD8Async")(address, 0, bytes,
                                                                                stream),
          "cuMemsetD8Async");
  }

 private:
  // Keeps the thread's context if it is on the right GPU, and else borrows that GPU's primary one.
  class Current {
   public:
    Current(Cuda& cuda, int device) : cuda_(cuda) {
      int now = -1;
      if (cuda.current_device_(&now) == 0 && now == device) return;
      void* context = nullptr;
      // Never released: were this the last reference, the launch would die with the context.
      cuda.check(cuda.library_.find<void**, int>("cuDevicePrimaryCtxRetain")(&context, device),
                 "cuDevicePrimaryCtxRetain");
      cuda.check(cuda.push_(context), "cuCtxPushCurrent");
      pushed_ = true;
    }
    ~Current() {
      void* context;
      if (pushed_) cuda_.pop_(&context);
    }

   private:
    Cuda& cuda_;
    bool pushed_ = false;
  };

  void check(int status, const char* call) const {
    if (status == 0) return;
    const char* reason = nullptr;
    library_.find<int, const char**>("cuGetErrorString")(status, &reason);
    raise(kRuntimeError, call, " failed: ", reason ? reason : "unknown error", " (", status, ")");
  }

  const Library library_{"libcuda.so.1"};
  int (*const current_device_)(int*) = library_.find<int*>("cuCtxGetDevice");
  int (*const push_)(void*) = library_.find<void*>("cuCtxPushCurrent_v2");
  int (*const pop_)(void**) = library_.find<void**>("cuCtxPopCurrent_v2");
  int (*const launch_)(const LaunchConfig*, void*, void**, void**) =
      library_.find<const LaunchConfig*, void*, void**, void**>("cuLaunchKernelEx");
};

}  // namespace

Driver& cuda_driver() {
  static Cuda driver;
  return driver;
}

}  // namespace normfuse
