#include "launch/gpu.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <cstdio>
#include <cstdlib>

#include "launch/arguments.h"

namespace normfuse {
namespace {

int native_image(const NativeKernel& native, Dtype dtype) {
  return kVariantCount + kFloatCount * native.module + static_cast<int>(dtype);
}

bool logs_choices() {
  const char* log = std::getenv("NORMFUSE_LOG");
  if (log && *log && log != std::string_view("choices"))
    raise(kValueError, "NORMFUSE_LOG is '", log, "', but must be choices or empty");
  return log && *log;
}

// python/normfuse/runtime/log.py writes the same line.
[[gnu::cold]] void log_choice(const Kernel& kernel, const Launch& launch, const Note& note) {
  const std::string line =
      text("normfuse: rows=", note.rows, " width=", note.width, " kernel=", kernel.name,
           " grid=", launch.grid[0], "x", launch.grid[1], "x", launch.grid[2],
           " threads=", launch.threads, " cluster=", launch.cluster, " pdl=", launch.pdl,
           note.release ? text(" release=", note.release) : "", "\n");
  std::fputs(line.c_str(), stderr);
}

// Fletcher's sum, as tools/embed.py takes it. A driver given a damaged image may crash.
uint64_t checksum(const Image& image) {
  uint64_t sum = 0, sum_of_sums = 0;
  for (uint32_t i = 0; i < image.size; ++i) sum_of_sums += sum += image.bytes[i];
  return sum_of_sums;
}

}  // namespace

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
      target(target_of(facts.architecture)),
      driver_(driver_for(device)),
      logs_choices_(logs_choices()) {
  for (int i = 0; i < kArchitectureCount; ++i) {
    if (facts.architecture == kArchitectures[i].name) images_ = kArchitectures[i].images;
  }
}

bool Gpu::has(const NativeKernel& native, Dtype dtype) const {
  if (!images_ || !(native.dtypes & bit(dtype))) return false;
  const Image& image = images_[native_image(native, dtype)];
  return image.bytes && image.cuda_major <= facts.driver_major;
}

void Gpu::expect_images() const {
  if (images_) return;
  raise(kRuntimeError, "this build of normfuse has no kernels for ", facts.architecture,
        "; if docs/building.md lists it, add it to NORMFUSE_ARCHS and rebuild");
}

std::string Gpu::driver_problem() const {
  if (!images_) return "";
  const NativeKernel& any = kNativeKernels[0];
  const int needed = images_[native_image(any, Dtype::kBf16)].cuda_major;
  if (needed <= facts.driver_major) return "";
  return text("the native kernels were built with CUDA ", needed,
              ", but the driver runs only CUDA ", facts.driver_major,
              "; update the driver, or rebuild normfuse with NORMFUSE_NVCC set to an nvcc ",
              facts.driver_major);
}

const Kernel& Gpu::kernel(const Variant& variant) {
  const int index = static_cast<int>(&variant - kVariants);
  Slot& slot = variants_[index];
  if (slot.is_loaded.load(std::memory_order_acquire)) return slot.kernel;
  return load(slot, index, variant.name);
}

const Kernel& Gpu::kernel(const NativeKernel& native, Dtype dtype) {
  Slot& slot = natives_[&native - kNativeKernels][static_cast<int>(dtype)];
  if (slot.is_loaded.load(std::memory_order_acquire)) return slot.kernel;
  return load(slot, native_image(native, dtype),
              text("normfuse_", native.name, "_", kSymbolSuffixes[static_cast<int>(dtype)]));
}

const Kernel& Gpu::load(Slot& slot, int index, const std::string& name) {
  expect_images();
  const Image& image = images_[index];
  const std::lock_guard<std::mutex> lock(loading_);
  if (slot.is_loaded) return slot.kernel;
  if (!modules_[index]) {
    if (!image.bytes || checksum(image) != image.checksum) {
      raise(kRuntimeError, "the image of the kernel '", name, "' is corrupt; reinstall normfuse");
    }
    modules_[index] = driver_.load_module(device.device_id, image.bytes);
  }
  void* function =
      driver_.find_kernel(device.device_id, modules_[index], name.c_str(), image.shared_bytes);
  slot.kernel = {function, image.shared_bytes, name};
  slot.is_loaded = true;
  return slot.kernel;
}

void* Gpu::stream() const { return TVMFFIEnvGetStream(device.device_type, device.device_id); }

int Gpu::max_cluster(const Kernel& kernel) const {
  return driver_.max_cluster(device.device_id, stream(), kernel);
}

void Gpu::zero(void* address, size_t bytes) const {
  driver_.zero(device.device_id, stream(), address, bytes);
}

void Gpu::launch(const Kernel& kernel, Launch launch, const void* parameters, size_t bytes,
                 const Note& note) const {
  launch.pdl &= target.pdl;
  if (logs_choices_) log_choice(kernel, launch, note);
  driver_.launch(device.device_id, stream(), kernel, launch, parameters, bytes);
}

NORMFUSE_EXPORT(abi_version, 0, 0) { set_result(result, kAbiVersion); }
NORMFUSE_EXPORT(version, 0, 0) { set_result(result, kVersion); }
NORMFUSE_EXPORT(source_digest, 0, 0) { set_result(result, kSourceDigest); }
NORMFUSE_EXPORT(has_kernels, 1, 1) {
  set_result(result, Gpu::of(arguments.device({"device"})).has_images());
}
NORMFUSE_EXPORT(driver_problem, 1, 1) {
  set_result(result, Gpu::of(arguments.device({"device"})).driver_problem());
}

}  // namespace normfuse
