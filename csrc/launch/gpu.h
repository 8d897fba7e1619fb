// One GPU: its facts, and its kernels, each loaded on first use.
#pragma once

#include <atomic>
#include <mutex>

#include "launch/images.h"
#include "launch/kernels.h"
#include "platform/driver.h"

namespace normfuse {

// What NORMFUSE_LOG=choices says of a launch, besides its kernel and grid.
struct Note {
  int64_t rows, width;
  const char* release = nullptr;
};

class Gpu {
 public:
  static Gpu& of(DLDevice device, Name whose = {"device"});

  bool has_images() const { return images_ != nullptr; }
  bool has(const NativeKernel& native, Dtype dtype) const;
  void expect_images() const;
  // Empty, unless the driver is too old for this build's native kernels.
  std::string driver_problem() const;

  const Kernel& kernel(const Variant& variant);
  const Kernel& kernel(const NativeKernel& native, Dtype dtype);

  // These use the stream that the caller has given TVM-FFI for this device.
  int max_cluster(const Kernel& kernel) const;
  void zero(void* address, size_t bytes) const;
  void launch(const Kernel& kernel, Launch launch, const void* parameters, size_t bytes,
              const Note& note) const;

  template <class Parameters>
  void launch(const Variant& variant, int64_t programs, bool pdl, const Parameters& parameters,
              const Note& note) {
    // Triton appends two scratch pointers to every kernel's parameters.
    const struct {
      Parameters given;
      void* scratch[2];
    } block = {parameters, {}};
    const Launch shape = {
        {static_cast<unsigned>(programs), 1, 1}, static_cast<unsigned>(variant.threads), 1, pdl};
    launch(kernel(variant), shape, &block, sizeof block, note);
  }

  const DLDevice device;
  const GpuFacts facts;
  const Target& target;

 private:
  struct Slot {
    std::atomic<bool> is_loaded{false};
    Kernel kernel;
  };

  explicit Gpu(DLDevice device);
  void* stream() const;
  const Kernel& load(Slot& slot, int image, const std::string& name);

  Driver& driver_;
  const bool logs_choices_;
  const Image* images_ = nullptr;
  std::mutex loading_;
  void* modules_[kVariantCount + kNativeModuleCount * kFloatCount] = {};
  Slot variants_[kVariantCount], natives_[kNativeKernelCount][kFloatCount];
};

}  // namespace normfuse
