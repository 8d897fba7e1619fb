// The HIP runtime's module API, declared here so that the host code builds with no ROCm.
#include "platform/driver.h"
#include "platform/library.h"

namespace normfuse {
namespace {

constexpr int kMajor = 23, kMinor = 61, kComputeUnits = 63, kWaveSize = 87;  // hipDeviceAttribute_t

class Hip final : public Driver {
 public:
  GpuFacts describe(int device) override {
    auto attribute = [&](int which) {
      int value = 0;
      check(library_.find<int*, int, int>("hipDeviceGetAttribute")(&value, which, device),
            "hipDeviceGetAttribute");
      return value;
    };
    // HIP's stable attributes omit the stepping. ROCm supports only gfx942 among the 9.4 parts.
    const int major = attribute(kMajor), minor = attribute(kMinor);
    const bool fnuz = major == 9 && minor == 4, ocp = major == 9 && minor == 5;
    const std::string name = text("gfx", major, minor, fnuz ? "2" : ocp ? "0" : "x");
    return {name, attribute(kComputeUnits), attribute(kWaveSize), false, fnuz || ocp, fnuz};
  }

  void* load_module(int device, const void* image) override {
    const Current current(*this, device);
    // Loading counts as unsafe during a graph capture, unless the thread's mode is relaxed.
    auto exchange_mode = library_.find<int*>("hipThreadExchangeStreamCaptureMode");
    auto load = library_.find<void**, const void*>("hipModuleLoadData");
    void* module = nullptr;
    int mode = 2;  // hipStreamCaptureModeRelaxed
    check(exchange_mode(&mode), "hipThreadExchangeStreamCaptureMode");
    const int status = load(&module, image);
    exchange_mode(&mode);
    check(status, "hipModuleLoadData");
    return module;
  }

  Kernel find_kernel(int device, void* module, const char* name, unsigned shared_bytes) override {
    const Current current(*this, device);
    void* function = nullptr;
    check(
        library_.find<void**, void*, const char*>("hipModuleGetFunction")(&function, module, name),
        "hipModuleGetFunction");
    return {function, shared_bytes};
  }

  void launch(int device, void* stream, Kernel kernel, const Launch& launch, const void* parameters,
              size_t bytes) override {
    const Current current(*this, device);
    void* packed[] = {reinterpret_cast<void*>(1), const_cast<void*>(parameters),
                      reinterpret_cast<void*>(2), &bytes, reinterpret_cast<void*>(3)};
    check(launch_(kernel.function, launch.grid[0], launch.grid[1], launch.grid[2], launch.threads,
                  1, 1, kernel.shared_bytes, stream, nullptr, packed),
          "hipModuleLaunchKernel");
  }

  void zero(int device, void* stream, void* address, size_t bytes) override {
    const Current current(*this, device);
    check(library_.find<void*, int, size_t, void*>("hipMemsetAsync")(address, 0, bytes, stream),
          "hipMemsetAsync");
  }

 private:
  class Current {
   public:
    Current(Hip& hip, int device) : hip_(hip), wanted_(device) {
      hip.check(hip.get_device_(&before_), "hipGetDevice");
      if (before_ != wanted_) hip.check(hip.set_device_(wanted_), "hipSetDevice");
    }
    ~Current() {
      if (before_ != wanted_) hip_.set_device_(before_);
    }

   private:
    Hip& hip_;
    int wanted_, before_ = -1;
  };

  void check(int status, const char* call) const {
    if (status == 0) return;
    auto describe = reinterpret_cast<const char* (*)(int)>(
        reinterpret_cast<void*>(library_.find<int>("hipGetErrorString")));
    raise(kRuntimeError, call, " failed: ", describe(status), " (", status, ")");
  }

  using LaunchFunction = int (*)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                                 unsigned, void*, void**, void**);

  const Library library_{"libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"};
  int (*const get_device_)(int*) = library_.find<int*>("hipGetDevice");
  int (*const set_device_)(int) = library_.find<int>("hipSetDevice");
  const LaunchFunction launch_ = reinterpret_cast<LaunchFunction>(
      reinterpret_cast<void*>(library_.find<>("hipModuleLaunchKernel")));
};

}  // namespace

Driver& hip_driver() {
  static Hip driver;
  return driver;
}

}  // namespace normfuse
