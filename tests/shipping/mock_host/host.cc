// Makes every call of normfuse.h on the mock driver, and prints what each launched or threw.
#include <normfuse/normfuse.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>

namespace {

struct Launch {
  const char* name;
  const char* parameters;
  size_t bytes;
  void* stream;
};

constexpr DLDevice kGpu = {kDLCUDA, 1};
void* const kStream = reinterpret_cast<void*>(77);

struct Owned {
  std::string name;
  std::vector<int64_t> shape;
  std::unique_ptr<void, void (*)(void*)> memory;
  DLTensor tensor;
};
std::deque<Owned> owned;

const DLTensor* make(const char* name, std::vector<int64_t> shape,
                     DLDataType dtype = normfuse::kBFloat16) {
  size_t bytes = dtype.bits * dtype.lanes / 8;
  for (const int64_t size : shape) bytes *= size;
  owned.push_back({name, shape, {std::aligned_alloc(128, (bytes | 127) + 1), std::free}, {}});
  Owned& o = owned.back();
  o.tensor = {o.memory.get(), kGpu, int32_t(shape.size()), dtype, o.shape.data(), nullptr, 0};
  return &o.tensor;
}

// Names the tensors in the order that the kernel's parameters hold them.
int print_launch(const Launch* launch) {
  std::printf(" | %s on %zu:", launch->name, reinterpret_cast<size_t>(launch->stream));
  for (size_t at = 0; at + 8 <= launch->bytes; at += 8) {
    for (const Owned& o : owned) {
      if (!std::memcmp(launch->parameters + at, &o.tensor.data, 8))
        std::printf(" %s", o.name.c_str());
    }
  }
  return 0;
}

template <class Work>
void step(const char* name, Work work) {
  std::printf("%s", name);
  try {
    work();
  } catch (const normfuse::Error& error) {
    std::printf(" | %s: %s", error.kind().c_str(), error.what());
  }
  if (TVMFFIEnvGetStream(kGpu.device_type, kGpu.device_id)) std::printf(" | stream not restored");
  std::puts("");
}

#ifndef RELEASED_HEADERS
void fusions(const DLTensor& x, const normfuse::Norm& plain, const normfuse::Norm& add) {
  using namespace normfuse;
  constexpr DLDataType kInt32 = {kDLInt, 32, 1};
  Norm sandwich = add, gated = plain, experts = add, q, k;
  sandwich.post_weight = make("post_weight", {256});
  sandwich.residual_scale = make("residual_scale", {1}, kFloat32);
  step("sandwich", [&] { norm(kStream, x, sandwich); });
  sandwich.post_eps = -1;
  step("bad post_eps", [&] { norm(kStream, x, sandwich); });

  gated.gate = make("gate", {4, 256});
  gated.gate_first = gated.sigmoid = true;
  gated.group_size = 128;
  step("gate", [&] { norm(kStream, x, gated); });
  step("gate_backward", [&] {
    Gradients g;
    g.weight = gated.weight;
    g.gate = gated.gate;
    g.gate_first = g.sigmoid = true;
    g.group_size = gated.group_size;
    g.d_x = make("d_x", {4, 256});
    g.d_gate = make("d_gate", {4, 256});
    norm_backward(kStream, *make("d_out", {4, 256}), x, g);
  });
  gated.group_size = 100;
  step("bad group_size", [&] { norm(kStream, x, gated); });

  q.cos_sin = make("cos_sin", {16, 64}, kFloat32);
  q.positions = make("positions", {3, 4}, kInt32);
  q.axes = make("axes", {32}, kInt32);
  q.interleaved = true;
  k = q;
  q.weight = make("q_weight", {128});
  k.weight = make("k_weight", {128});
  q.out = make("q", {4, 8, 128});
  k.out = make("k", {4, 2, 128});
  step("rope", [&] { dual_norm(kStream, *q.out, q, *k.out, k); });

  Norm hinted = add;
  q.prefetch = k.prefetch = hinted.prefetch = make("next", {64, 256}, kBytes);
  step("hinted", [&] { norm(kStream, x, hinted); });
  step("hinted rope", [&] { dual_norm(kStream, *q.out, q, *k.out, k); });

  Norm nvfp4;
  nvfp4.weight = plain.weight;
  nvfp4.values = make("fp4", {4, 128}, {kDLFloat4_e2m1fn, 4, 2});
  nvfp4.scales = make("tiles", {128 * 16}, {kDLFloat8_e4m3fn, 8, 1});
  nvfp4.global_scale = make("global_scale", {1}, kFloat32);
  nvfp4.flags |= kScalePerBlock | kFp4;
  nvfp4.swizzled = true;
  step("nvfp4", [&] { norm(kStream, x, nvfp4); });
  nvfp4.flags |= kMxScales;
  step("bad mxfp4", [&] { norm(kStream, x, nvfp4); });

  experts.expert_index = make("index", {4, 2}, kInt32);
  experts.expert_gates = make("gates", {4, 2}, kFloat32);
  experts.expert_shared = make("shared", {4, 256});
  experts.expert_factor = 2.5;
  step("experts", [&] { norm(kStream, *make("rows", {9, 256}), experts); });
}
#endif

}  // namespace

extern "C" void mock_on_launch(int (*)(const Launch*));

int main() {
  using namespace normfuse;
  mock_on_launch(print_launch);
  const DLTensor &x = *make("x", {4, 256}), &x2 = *make("x2", {4, 128});
  Norm plain, add, fp8, second, half;
  plain.weight = add.weight = fp8.weight = half.weight = make("weight", {256});
  plain.out = add.out = make("out", {4, 256});
  add.residual = make("residual", {4, 256});
  add.residual_out = make("residual_out", {4, 256});
  fp8.rstd = make("rstd", {4}, kFloat32);
  fp8.values = make("values", {4, 256}, {kDLFloat8_e4m3fn, 8, 1});
  fp8.scales = make("scales", {4, 2}, kFloat32);
  fp8.flags |= kScalePerBlock;
  second.weight = make("weight2", {128});
  second.out = make("out2", {4, 128});
  half.out = make("half", {2, 256});

  step("has_kernels",
       [] { std::printf(" | %d %d", has_kernels(kGpu), has_kernels({kDLCUDA, 2})); });
  step("add", [&] { norm(kStream, x, add); });
  step("fp8", [&] { norm(kStream, x, fp8); });
  step("dual", [&] { dual_norm(kStream, x, plain, x2, second); });
  step("backward", [&] {
    Gradients g;
    g.d_residual_out = make("d_residual_out", {4, 256});
    g.weight = plain.weight;
    g.rstd = fp8.rstd;
    g.d_x = make("d_x", {4, 256});
    g.d_residual = make("d_residual", {4, 256});
    g.d_weight = make("d_weight", {256});
    g.partials = make("partials", {8, 256}, kFloat32);
    norm_backward(kStream, *make("d_out", {4, 256}), x, g);
  });
  step("bad shape", [&] { norm(kStream, x2, plain); });
  step("bad device", [&] {
    DLTensor lost = x;
    lost.device.device_id = -5;
    Norm in_place;
    in_place.out = &lost;
    norm(kStream, lost, in_place);
  });

  const Limits limits = {2, 8, 512};
  std::vector<void*> workspaces;
  for (const char* name : {"w0", "w1"}) {
    const DLTensor& workspace = *make(name, {workspace_bytes(limits)}, kBytes);
    init_workspace(kStream, workspace, limits);
    workspaces.push_back(workspace.data);
  }
  uint32_t status[kMaxRanks] = {kRankMissing};  // stale, so the constructor must clear it
  Communicator comm(kGpu, limits, 0, workspaces, status);
  step("all_reduce", [&] { comm.all_reduce(kStream, x, add); });
  step("reduce_scatter", [&] {
    CollectiveOptions options;
    options.add_in = make("add_in", {2, 256});
    comm.reduce_scatter(kStream, x, half, options);
  });
  step("all_gather", [&] {
    CollectiveOptions options;
    options.counts = {4, 1};
    comm.all_gather(kStream, x, copy_to(*make("five", {5, 256})), options);
  });
  step("all_to_all", [&] { comm.all_to_all(kStream, x, copy_to(*plain.out)); });
  step("gather_dual", [&] {
    comm.all_gather_dual_norm(kStream, *make("own", {2, 384}), *make("gathered", {4, 384}), plain,
                              second);
  });
  step("too many counts", [&] {
    CollectiveOptions options;
    options.counts.resize(100);
    comm.all_gather(kStream, x, plain, options);
  });
  step("healthy", [&] { comm.check(); });
  status[1] = kRankMissing;
  step("broken", [&] { comm.check(); });
#ifndef RELEASED_HEADERS
  Communicator other(kGpu, limits, 1, workspaces, status);
  step("tagged", [&] {
    CollectiveOptions options;
    options.tag = 7;
    Norm hinted = add;
    hinted.prefetch = make("ahead", {64, 256});
    other.all_reduce(kStream, x, hinted, options);
  });
  other.abort();
  step("aborted", [&] { other.check(); });
  fusions(x, plain, add);
#endif
}
