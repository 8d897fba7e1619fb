// The exported collectives. They take only a table of peer pointers, so any host can supply them.
#include <memory>

#include "collective/planner.h"

namespace normfuse {
namespace {

struct Communicator {
  Gpu& gpu;
  Settings settings;

  void expect_unbroken() const {
    const volatile uint32_t* status = settings.group.status;
    const char* causes[] = {"", " did not arrive in time", " made a different call",
                            " ran two calls at once", " aborted"};
    std::string report;
    for (int rank = 0; rank < settings.limits.ranks; ++rank) {
      if (const uint32_t cause = status[rank] & kCauseMask)
        report += text("rank ", rank, causes[cause % std::size(causes)], "; ");
    }
    if (!report.empty())
      raise(kRuntimeError, "a collective failed: ", report, "make a new communicator");
  }

  void call(Arguments& arguments) const {
    arguments.expect_signature("collective", "a collective", kCollectiveArguments,
                               kCollectiveArguments + kMaxRanks);
    expect_unbroken();
    const CollectiveRequest request(arguments, settings.limits, settings.group.rank, gpu.device);
    // Launched even with no rows: a peer that has some must learn that the ranks disagree.
    launch_call(settings, gpu, request);
  }
};

char* address(Arguments& arguments, Name name, int alignment) {
  const int64_t value = arguments.integer(name, 1, INT64_MAX);
  if (value % alignment) raise(kValueError, name, " must be a multiple of ", alignment);
  return reinterpret_cast<char*>(value);
}

}  // namespace

NORMFUSE_EXPORT(workspace_bytes, 4, 4) { set_result(result, Limits(arguments).bytes()); }

NORMFUSE_EXPORT(init_workspace, 5, 5) {
  const Tensor workspace = arguments.tensor({"workspace"});
  const Limits limits(arguments);
  if (workspace.dims() != 1 || workspace.bytes() != 1 || workspace.raw->dtype.lanes != 1 ||
      workspace.stride(0) != 1 || workspace.elements < limits.bytes()) {
    raise(kValueError, "workspace must be ", limits.bytes(), " or more contiguous bytes");
  }
  Gpu::of(workspace.raw->device, workspace.name).zero(workspace.data, limits.bytes_to_zero());
}

NORMFUSE_EXPORT(make_communicator, 11, 10 + kMaxRanks) {
  Gpu& gpu = Gpu::of(arguments.device({"device"}));
  const Limits limits(arguments);
  Group group = {};
  group.ranks = limits.ranks;
  group.rank = static_cast<int>(arguments.integer({"rank"}, 0, limits.ranks - 1));
  const double timeout = arguments.number({"timeout"});
  if (!(timeout > 0 && timeout <= 1e9))
    raise(kValueError, "timeout is ", timeout, ", but must be above 0 and at most 1e9 seconds");
  group.timeout_ns = static_cast<uint64_t>(timeout * 1e9);
  const int64_t max_sms = arguments.integer({"max_sms"}, 0, INT32_MAX);
  int64_t sms = std::min<int64_t>(max_sms ? max_sms : INT32_MAX, gpu.facts.sms);
  if (auto given = arguments.named({"sms"}))
    sms = std::min(sms, given->integer({"sms"}, 1, INT32_MAX));
  const int64_t push_limit = arguments.integer({"push_limit"}, -1, int64_t{1} << 56);
  group.status = reinterpret_cast<uint32_t*>(address(arguments, {"status"}, 4));
  if (arguments.remaining() != limits.ranks) {
    raise(kValueError, "there are ", limits.ranks, " ranks, but ", arguments.remaining(),
          " workspaces");
  }
  for (int rank = 0; rank < limits.ranks; ++rank)
    group.workspace[rank] = address(arguments, {"a workspace's address"}, alignof(Control));
  group.inbox_bytes = static_cast<uint32_t>(limits.inbox_bytes());
  group.staging_bytes = limits.staging_bytes();

  gpu.expect_images();
  if (const std::string problem = gpu.driver_problem(); !problem.empty())
    raise(kRuntimeError, problem);
  // Loading a kernel can wait for running ones, so none may be left to load once a rank spins.
  for (const NativeKernel& kernel : kNativeKernels) {
    if (kernel.local_recipe >= 0 || !(kernel.dtypes & bit(limits.dtype))) continue;
    if (!gpu.has(kernel, limits.dtype)) {
      raise(kRuntimeError, "this build of normfuse has no collectives for ", gpu.facts.architecture,
            "; rebuild it with NORMFUSE_NATIVE=ON");
    }
    gpu.kernel(kernel, limits.dtype);
  }

  const int64_t default_push_limit =
      sms * (limits.ranks > 2 ? kPushBytesPerSm : kPairPushBytesPerSm);
  const Settings settings = {
      limits, group, static_cast<int>(sms),
      static_cast<int>(max_sms && max_sms < kMaxBlocks ? max_sms : kMaxBlocks),
      push_limit < 0 ? default_push_limit : push_limit};
  std::unique_ptr<Communicator> communicator(new Communicator{gpu, settings});
  auto call = [](void* self, const TVMFFIAny* values, int32_t count, TVMFFIAny*) {
    return guarded([&] {
      Arguments given(values, count);
      static_cast<Communicator*>(self)->call(given);
    });
  };
  auto destroy = [](void* self) { delete static_cast<Communicator*>(self); };
  TVMFFIObjectHandle function = nullptr;
  if (TVMFFIFunctionCreate(communicator.get(), call, destroy, &function))
    raise(kRuntimeError, "cannot allocate a function");
  communicator.release();
  result->type_index = kTVMFFIFunction;
  result->v_obj = static_cast<TVMFFIObject*>(function);
}

}  // namespace normfuse
