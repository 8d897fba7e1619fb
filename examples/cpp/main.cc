// Add + RMSNorm, alone and after a two-rank all-reduce, in CUDA graphs and with no Python.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>

#include "gpu.h"
#include "reference.h"

namespace {

constexpr int64_t kTokens = 32, kHidden = 4096;
constexpr int kRanks = 2, kReplays = 10;
constexpr double kEps = 1e-5;

const Bf16s kResidual = random_values(kTokens * kHidden, 100),
            kWeight = random_values(kHidden, 101);

// One layer's tensors, on a stream of their own.
struct Layer {
  explicit Layer(unsigned seed) : input(random_values(kTokens * kHidden, seed)) {
    norm.residual = &residual.tensor;
    norm.weight = &weight.tensor;
    norm.out = &y.tensor;
    norm.residual_out = &residual_out.tensor;
    norm.eps = kEps;
  }

  void spoil_outputs() {
    y.fill_with_nan(stream.handle);
    residual_out.fill_with_nan(stream.handle);
    check(cudaStreamSynchronize(stream.handle));
  }

  void expect_norm_of(const Bf16s& rows) const {
    expect_within(0, "residual_out", residual_out.read(), add(rows, kResidual));
    expect_within(1, "y", y.read(), add_rms_norm(rows, kResidual, kWeight, kEps));
  }

  const Bf16s input;
  Array x{{kTokens, kHidden}, input}, residual{{kTokens, kHidden}, kResidual};
  Array weight{{kHidden}, kWeight};
  Array y{{kTokens, kHidden}, normfuse::kBFloat16};
  Array residual_out{{kTokens, kHidden}, normfuse::kBFloat16};
  normfuse::Norm norm;
  Stream stream;
};

// The median over batches that are short enough never to fill the driver's queue.
template <class Work>
double host_microseconds(Work work) {
  constexpr int kBatches = 21, kCalls = 100;
  std::vector<double> times;
  for (int batch = 0; batch < kBatches; ++batch) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < kCalls; ++call) work();
    const std::chrono::duration<double, std::micro> spent =
        std::chrono::steady_clock::now() - start;
    times.push_back(spent.count() / kCalls);
    check(cudaDeviceSynchronize());
  }
  std::sort(times.begin(), times.end());
  return times[kBatches / 2];
}

void add_and_norm() {
  Layer layer(0);
  auto launch = [&] { normfuse::norm(layer.stream.handle, layer.x.tensor, layer.norm); };
  layer.stream.capture(launch);
  layer.spoil_outputs();
  layer.stream.replay();
  check(cudaDeviceSynchronize());
  layer.expect_norm_of(layer.input);
  std::printf("add + norm: correct in a graph; %.2f us of host time per launch\n",
              host_microseconds(launch));
}

// The ranks are two streams on one GPU. On several GPUs, the workspaces would be peer mappings.
void all_reduce_and_norm() {
  const normfuse::Limits limits = {kRanks, kTokens, kHidden, normfuse::kBFloat16};
  const int64_t bytes = normfuse::workspace_bytes(limits);
  Layer layers[kRanks] = {Layer(1), Layer(2)};
  Array workspaces[kRanks] = {{{bytes}, normfuse::kBytes}, {{bytes}, normfuse::kBytes}};
  for (int rank = 0; rank < kRanks; ++rank)
    normfuse::init_workspace(layers[rank].stream.handle, workspaces[rank].tensor, limits);
  check(cudaDeviceSynchronize());

  normfuse::RankOptions options;
  options.timeout = 10;
  check(cudaDeviceGetAttribute(&options.max_sms, cudaDevAttrMultiProcessorCount, kGpu.device_id));
  options.max_sms /= kRanks;  // both ranks' kernels must be resident at once
  void* pinned;
  check(cudaHostAlloc(&pinned, kRanks * normfuse::kMaxRanks * 4, cudaHostAllocMapped));
  const std::unique_ptr<void, decltype(&cudaFreeHost)> owner(pinned, cudaFreeHost);

  const std::vector<void*> addresses = {workspaces[0].tensor.data, workspaces[1].tensor.data};
  std::vector<normfuse::Communicator> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    uint32_t* status = static_cast<uint32_t*>(pinned) + rank * normfuse::kMaxRanks;
    ranks.emplace_back(kGpu, limits, rank, addresses, status, options);
  }
  auto launch = [&](int rank) {
    ranks[rank].all_reduce(layers[rank].stream.handle, layers[rank].x.tensor, layers[rank].norm);
  };
  auto verify = [&] {
    check(cudaDeviceSynchronize());
    for (normfuse::Communicator& rank : ranks) rank.check();
    for (const Layer& layer : layers) layer.expect_norm_of(add(layers[0].input, layers[1].input));
    expect_within(0, "rank 1's y", layers[1].y.read(), layers[0].y.read());
  };

  for (int rank = 0; rank < kRanks; ++rank) layers[rank].stream.capture([&] { launch(rank); });
  for (int replay = 0; replay < kReplays; ++replay) {
    for (Layer& layer : layers) layer.spoil_outputs();
    for (Layer& layer : layers) layer.stream.replay();
    verify();
  }
  const double time = host_microseconds([&] {
    for (int rank = 0; rank < kRanks; ++rank) launch(rank);
  });
  verify();
  std::printf("all-reduce + add + norm: correct in graphs; %.2f us of host time per launch\n",
              time / kRanks);
}

void expect_no_python() {
  std::ifstream maps("/proc/self/maps");
  bool saw_normfuse = false;
  for (std::string line; std::getline(maps, line);) {
    const std::string file = line.substr(line.rfind('/') + 1);
    saw_normfuse |= file.find("libnormfuse") == 0;
    if (file.find("libpython") == 0 || file.find("libtorch") == 0)
      throw std::runtime_error(file + " is mapped");
  }
  if (!saw_normfuse) throw std::runtime_error("/proc/self/maps does not list libnormfuse.so");
  std::puts("no libpython or libtorch is mapped");
}

}  // namespace

int main() try {
  check(cudaSetDevice(kGpu.device_id));
  add_and_norm();
  all_reduce_and_norm();
  expect_no_python();
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
