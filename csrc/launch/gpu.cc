#include "launch/gpu.h"

#include <tvm/ffi/extra/c_env_api.h>

#include "launch/arguments.h"
#include "normfuse/constants.h"

namespace normfuse {
namespace {

constexpr int kNativeKernels = static_cast<int>(Native::kCount) * 3;

constexpr const char* kFormatNames[] = {"Bf16", "Fp16", "Fp32"};
constexpr const char* kNativeNames[] = {"norm_1",
                                        "norm_1_clustered",
                                        "norm_2",
                                        "norm_streaming",
                                        "norm_2_clustered",
                                        "norm_wide",
                                        "add_1",
                                        "add_1_clustered",
                                        "add_2",
                                        "add_streaming",
                                        "add_2_clustered",
                                        "add_wide",
                                        "norm_128",
                                        "norm_512",
                                        "norm_options",
                                        "add_fp8",
                                        "dual",
                                        "dual_128",
                                        "push",
                                        "push_unaligned",
                                        "pull",
                                        "pull_unaligned",
                                        "push_common",
                                        "pull_common",
                                        "one_shot_plain_2",
                                        "one_shot_plain_4",
                                        "one_shot_plain_8",
                                        "one_shot_add_2",
                                        "one_shot_add_4",
                                        "one_shot_add_8",
                                        "one_shot_any_2",
                                        "one_shot_any_4",
                                        "one_shot_any_8"};
static_assert(std::size(kNativeNames) == static_cast<size_t>(Native::kCount));

int native_image(NativeModule module, Dtype dtype) {
  return kVariantCount + 3 * static_cast<int>(module) + static_cast<int>(dtype);
}

// Fletcher's sum, as tools/embed.py takes it. A driver given a damaged image may crash.
uint64_t checksum(const Image& image) {
  uint64_t sum = 0, sum_of_sums = 0;
  for (uint32_t i = 0; i < image.size; ++i) sum_of_sums += sum += image.bytes[i];
  return sum_of_sums;
}

}  // namespace

const Variant& choose_variant(const Needs& needs) {
  for (const Variant* v = kVariants; v < kVariants + kVariantCount; ++v) {
    if (v->family == needs.family && v->dtype == needs.dtype && v->residual == needs.residual &&
        v->quantize == needs.quantize && (v->loops || needs.width <= v->columns) &&
        (needs.aligned || !v->aligned) && (v->any_weight || !needs.fp32_weight)) {
      return *v;
    }
  }
  raise(kRuntimeError, "the catalog has no catch-all variant for this call");
}

Gpu& Gpu::of(DLDevice device, Name whose) {
  static std::atomic<Gpu*> gpus[2][kMaxDevices];
  static std::mutex creating;
  if (!is_gpu(device) || device.device_id < 0 || device.device_id >= kMaxDevices) {
    raise(kValueError, whose, " is on ", spelled(device), ", but must be on a GPU");
  }
  std::atomic<Gpu*>& gpu = gpus[device.device_type == kDLROCM][device.device_id];
  if (!gpu.load(std::memory_order_acquire)) {
    const std::lock_guard<std::mutex> lock(creating);
    if (!gpu) gpu = new Gpu(device);  // never freed: the driver may be gone by the time of exit
  }
  return *gpu;
}

Gpu::Gpu(DLDevice device)
    : device(device),
      facts(driver_for(device).describe(device.device_id)),
      driver_(driver_for(device)),
      modules_(new void*[kVariantCount + kNativeImages]()),
      functions_(new std::atomic<void*>[kVariantCount + kNativeKernels]()) {
  for (int i = 0; i < kArchitectureCount; ++i) {
    if (facts.architecture == kArchitectures[i].name) images_ = kArchitectures[i].images;
  }
}

bool Gpu::has_native(NativeModule module, Dtype dtype) const {
  if (!images_) return false;
  const Image& image = images_[native_image(module, dtype)];
  return image.bytes && image.cuda_major <= facts.driver_major;
}

void Gpu::expect_images() const {
  if (images_) return;
  raise(kRuntimeError, "this build of normfuse has no kernels for ", facts.architecture,
        "; add it to NORMFUSE_ARCHS, which takes sm_80 and later, gfx942 and gfx950, and rebuild");
}

Kernel Gpu::kernel(const Variant& variant) {
  const int index = static_cast<int>(&variant - kVariants);
  if (void* function = functions_[index].load(std::memory_order_acquire))
    return {function, images_[index].shared_bytes};
  return load(index, index, variant.name);
}

Kernel Gpu::kernel(Native native, Dtype dtype) {
  const int index = static_cast<int>(native),
            slot = kVariantCount + 3 * index + static_cast<int>(dtype);
  if (void* function = functions_[slot].load(std::memory_order_acquire)) return {function, 0};
  const NativeModule module =
      native < Native::kPush ? NativeModule::kFewRows : NativeModule::kCollectives;
  const std::string name =
      text("normfuse_", kNativeNames[index], "_", kFormatNames[static_cast<int>(dtype)]);
  return load(slot, native_image(module, dtype), name.c_str());
}

Kernel Gpu::load(int slot, int index, const char* name) {
  expect_images();
  const Image& image = images_[index];
  const std::lock_guard<std::mutex> lock(loading_);
  if (!modules_[index]) {
    if (!image.bytes || checksum(image) != image.checksum) {
      raise(kRuntimeError, "the image of the kernel '", name, "' is corrupt; reinstall normfuse");
    }
    modules_[index] = driver_.load_module(device.device_id, image.bytes);
  }
  const Kernel kernel =
      driver_.find_kernel(device.device_id, modules_[index], name, image.shared_bytes);
  functions_[slot] = kernel.function;
  return kernel;
}

void Gpu::zero(void* address, size_t bytes) const {
  driver_.zero(device.device_id, TVMFFIEnvGetStream(device.device_type, device.device_id), address,
               bytes);
}

void Gpu::launch(Kernel kernel, Launch launch, const void* parameters, size_t bytes) const {
  launch.pdl &= facts.hopper_launch;
  void* stream = TVMFFIEnvGetStream(device.device_type, device.device_id);
  driver_.launch(device.device_id, stream, kernel, launch, parameters, bytes);
}

NORMFUSE_EXPORT(abi_version, 0, 0) { set_result(result, kAbiVersion); }
NORMFUSE_EXPORT(version, 0, 0) { set_result(result, kVersion); }
NORMFUSE_EXPORT(source_digest, 0, 0) { set_result(result, kSourceDigest); }
NORMFUSE_EXPORT(has_kernels, 1, 1) {
  set_result(result, Gpu::of(arguments.device({"device"})).has_images());
}

}  // namespace normfuse
