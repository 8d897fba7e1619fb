// Binds FlashInfer's CUDA kernels (bf16) to TVM-FFI.
#include <cuda_runtime.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

// FlashInfer sizes its all-reduce's grid for the whole GPU, which ranks that are streams must
// share. It asks once and keeps the answer, so this notes where.
static int* kept_sm_count = nullptr;

static cudaError_t GetAttribute(int* value, cudaDeviceAttr which, int device) {
  if (which == cudaDevAttrMultiProcessorCount) kept_sm_count = value;
  return cudaDeviceGetAttribute(value, which, device);
}

#define cudaDeviceGetAttribute GetAttribute
#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>
#undef cudaDeviceGetAttribute
#include <flashinfer/comm/trtllm_moe_allreduce_fusion.cuh>
#include <flashinfer/norm.cuh>

namespace fusion = flashinfer::trtllm_allreduce_fusion;
namespace moe = flashinfer::trtllm_moe_allreduce_fusion;
using tvm::ffi::TensorView;
using Params = fusion::AllReduceFusionParams<__nv_bfloat16>;
using Pattern = fusion::AllReduceFusionPattern;

template <int kRanks>
constexpr auto kMoeLauncher =
    moe::moefinalize_allreduce_fusion_kernel_launcher<__nv_bfloat16, kRanks, true, true, false,
                                                      float>;

template <typename T = __nv_bfloat16>
static T* Data(TensorView t) {
  return static_cast<T*>(t.data_ptr());
}

static cudaStream_t Stream(TensorView t) {
  return static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, t.device().device_id));
}

// Contiguous tensors; `scales` is fp32 [hidden / 128, rows rounded up to 4].
static void AddFp8(TensorView values, TensorView scales, TensorView normed, TensorView x,
                   TensorView residual, TensorView weight, double eps, bool pdl) {
  const uint32_t rows = x.size(0), hidden = x.size(1);
  TVM_FFI_ICHECK(flashinfer::norm::FusedAddRMSNormFP8BlockQuant(
                     Data(x), Data(residual), Data(weight), Data<__nv_fp8_e4m3>(values),
                     Data<float>(scales), Data(normed), rows, hidden, hidden, hidden, hidden,
                     hidden, scales.size(1), eps, pdl, Stream(x)) == cudaSuccess);
}

// The caller makes the workspace, so that the ranks can be streams on one GPU.
template <typename Params>
static Params Common(TensorView table, int64_t rank, TensorView x, TensorView residual,
                     TensorView weight, TensorView residual_out, double eps) {
  Params p{};
  p.nranks = (table.size(0) - 1) / 3;
  p.rank = rank;
  p.size = residual.numel();
  p.hidden_dim = residual.size(1);
  p.workspace = static_cast<void**>(table.data_ptr());
  p.allreduce_in = x.data_ptr();
  p.residual_in = residual.data_ptr();
  p.residual_out = residual_out.data_ptr();
  p.rms_gamma = weight.data_ptr();
  p.rms_eps = eps;
  p.stream = Stream(x);
  return p;
}

// Sums in fp32.
template <Pattern kPattern>
static void Launch(Params p, bool one_shot, bool pdl) {
  p.pattern = kPattern;
  p.use_oneshot = one_shot;
  auto launch =
      p.nranks == 2   ? fusion::allreduce_fusion_kernel_launcher<kPattern, __nv_bfloat16, 2, true>
      : p.nranks == 4 ? fusion::allreduce_fusion_kernel_launcher<kPattern, __nv_bfloat16, 4, true>
                      : fusion::allreduce_fusion_kernel_launcher<kPattern, __nv_bfloat16, 8, true>;
  TVM_FFI_ICHECK(launch(p, pdl) == cudaSuccess);
}

template <int kWeightOffset>
static void AllReduce(TensorView table, int64_t rank, TensorView x, TensorView residual,
                      TensorView weight, TensorView out, TensorView residual_out, double eps,
                      bool one_shot, bool pdl) {
  auto p = Common<Params>(table, rank, x, residual, weight, residual_out, eps);
  p.norm_out = out.data_ptr();
  p.weight_bias = kWeightOffset;
  Launch<Pattern::kARResidualRMSNorm>(p, one_shot, pdl);
}

static void AllReduceOnSms(TensorView table, int64_t rank, TensorView x, TensorView residual,
                           TensorView weight, TensorView out, TensorView residual_out, double eps,
                           bool one_shot, bool pdl, int64_t sms) {
  const int all = fusion::get_sm_count();
  *kept_sm_count = sms;
  AllReduce<0>(table, rank, x, residual, weight, out, residual_out, eps, one_shot, pdl);
  *kept_sm_count = all;
}

// `scales` is read by the static form and written by the others.
template <Pattern kPattern>
static void AllReduceFp8(TensorView table, int64_t rank, TensorView x, TensorView residual,
                         TensorView weight, TensorView values, TensorView scales,
                         TensorView residual_out, double eps, bool one_shot, bool pdl) {
  auto p = Common<Params>(table, rank, x, residual, weight, residual_out, eps);
  p.quant_out = values.data_ptr();
  p.scale_out = p.scale_factor = Data<float>(scales);
  p.block_quant_group_size = 128;
  p.tma_aligned_mn = (x.size(0) + 3) / 4 * 4;
  Launch<kPattern>(p, one_shot, pdl);
}

// `index` is int32 [rows * k] into the rows of `experts`, and `gates` fp32 [rows, k].
static void MoeAllReduce(TensorView table, int64_t rank, TensorView experts, TensorView index,
                         TensorView gates, TensorView shared, TensorView residual,
                         TensorView weight, TensorView out, TensorView residual_out, double eps,
                         bool pdl) {
  auto p = Common<moe::MoeFinalizeAllReduceFusionParams<__nv_bfloat16>>(
      table, rank, experts, residual, weight, residual_out, eps);
  p.norm_out = out.data_ptr();
  p.top_k = gates.size(1);
  p.expert_scale_factor = gates.data_ptr();
  p.shared_expert_output = shared.data_ptr();
  p.expanded_idx_to_permuted_idx = Data<int32_t>(index);
  auto launch = p.nranks == 2 ? kMoeLauncher<2> : p.nranks == 4 ? kMoeLauncher<4> : kMoeLauncher<8>;
  TVM_FFI_ICHECK(launch(p, pdl) == cudaSuccess);
}

#define EXPORT(name, ...) TVM_FFI_DLL_EXPORT_TYPED_FUNC(flashinfer_##name, (__VA_ARGS__));
EXPORT(add_fp8, AddFp8)
EXPORT(allreduce, AllReduce<0>)
EXPORT(allreduce_on_sms, AllReduceOnSms)
EXPORT(allreduce_gemma, AllReduce<1>)
EXPORT(allreduce_static_fp8, AllReduceFp8<Pattern::kARResidualRMSNormFP8Quant>)
EXPORT(allreduce_row_fp8, AllReduceFp8<Pattern::kARResidualRMSNormDynamicFP8Quant>)
EXPORT(allreduce_packed_fp8, AllReduceFp8<Pattern::kARResidualRMSNormPerTokenGroupFP8PackedQuant>)
EXPORT(allreduce_mxfp8, AllReduceFp8<Pattern::kARResidualRMSNormMXFP8Quant>)
EXPORT(moe_allreduce, MoeAllReduce)
