// One GPU: its facts, and its kernels, each loaded on first use.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "launch/images.h"
#include "platform/driver.h"

namespace normfuse {

// The kernels of norm/few_rows.cu, and then those of collective/kernels.cu.
enum class Native : uint8_t {
  kNormLean,  // each of these two starts the six forms that norm/few_rows.cc names
  kAddLean = kNormLean + 6,
  kNorm128 = kAddLean + 6,
  kNorm512,
  kNormOptions,
  kAddFp8,
  kDual,
  kDual128,
  kPush,
  kPushUnaligned,
  kPull,
  kPullUnaligned,
  kPushCommon,  // from here on, only for the 16-bit formats
  kPullCommon,
  kOneShotPlain,  // each of these three is followed by its forms for 4 and for 8 senders
  kOneShotAdd = kOneShotPlain + 3,
  kOneShotAny = kOneShotAdd + 3,
  kCount = kOneShotAny + 3,
};

inline Native after(Native kernel, int places) {
  return static_cast<Native>(static_cast<int>(kernel) + places);
}

struct Needs {
  Family family;
  Dtype dtype, residual;
  int64_t width;
  bool aligned, fp32_weight, quantize;
};

const Variant& choose_variant(const Needs& needs);

class Gpu {
 public:
  static Gpu& of(DLDevice device, Name whose = {"device"});

  bool has_images() const { return images_ != nullptr; }
  bool has_native(NativeModule module, Dtype dtype) const;
  void expect_images() const;

  Kernel kernel(const Variant& variant);
  Kernel kernel(Native native, Dtype dtype);

  // These use the stream that the caller has given TVM-FFI for this device.
  void zero(void* address, size_t bytes) const;
  void launch(Kernel kernel, Launch launch, const void* parameters, size_t bytes) const;

  template <class Parameters>
  void launch(const Variant& variant, int64_t programs, bool pdl, const Parameters& parameters) {
    // Triton appends two scratch pointers to every kernel's parameters.
    const struct {
      Parameters given;
      void* scratch[2];
    } block = {parameters, {}};
    const Launch shape = {
        {static_cast<unsigned>(programs), 1, 1}, static_cast<unsigned>(variant.threads), 1, pdl};
    launch(kernel(variant), shape, &block, sizeof block);
  }

  const DLDevice device;
  const GpuFacts facts;

 private:
  explicit Gpu(DLDevice device);
  Kernel load(int slot, int image, const char* name);

  Driver& driver_;
  const Image* images_ = nullptr;
  std::mutex loading_;
  std::unique_ptr<void*[]> modules_;
  std::unique_ptr<std::atomic<void*>[]> functions_;
};

}  // namespace normfuse
