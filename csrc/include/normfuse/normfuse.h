// normfuse for C++ hosts. docs/cpp.md is the guide, and docs/ffi.md describes each argument.
// A call checks its arguments, launches on `stream` (a cudaStream_t or hipStream_t) and returns.
// It allocates no GPU memory and keeps no tensor. Bad input throws normfuse::Error.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "normfuse/operands.h"  // Norm and Gradients

namespace normfuse {
inline namespace host {

constexpr DLDataType kBFloat16 = {kDLBfloat, 16, 1}, kFloat16 = {kDLFloat, 16, 1},
                     kFloat32 = {kDLFloat, 32, 1}, kBytes = {kDLUInt, 8, 1};

// What a communicator is made for. Equal on every rank.
struct Limits {
  int ranks;
  int64_t max_tokens, hidden;
  DLDataType dtype = kBFloat16;
};

struct RankOptions {
  double timeout = 600;     // seconds
  int max_sms = 0;          // 0 for all; equal on every rank
  int64_t push_limit = -1;  // -1 for the default; equal on every rank
};

// The tags keep code built on two versions of a type apart, should they meet in one process.
struct [[gnu::abi_tag("fields4")]] CollectiveOptions {
  std::vector<int64_t> counts;       // each rank's rows; empty for the balanced split
  const DLTensor* add_in = nullptr;  // only in a reduce-scatter
  int max_sms = 0;
  int64_t tag = 0;  // ranks whose tags differ have made different calls
};

namespace detail {

inline Call& add_norm(Call& call, const Norm& n) {
  call.add(n.residual, n.weight, n.out, n.residual_out, n.rstd, n.values, n.scales);
  return call.add(n.eps, n.multiplier, n.weight_offset, n.scale, int64_t{n.flags});
}

// A call has one hint, so the first norm's wins.
inline void add_hint(Call& call, const DLTensor* first, const DLTensor* second = nullptr) {
  if (first || second) call.add_named("prefetch", "", first ? first : second);
}

inline Call& add_limits(Call& call, const Limits& limits) {
  return call.add(limits.ranks, limits.max_tokens, limits.hidden, limits.dtype);
}

}  // namespace detail

// Does this build have images for the GPU?
inline bool has_kernels(DLDevice device) {
  detail::Call call;
  return call.add(device).to(normfuse_has_kernels).v_int64;
}

// Does the library that is loaded take this name in the named tail of an FFI function?
inline bool takes(const char* function, const char* name) {
  detail::Call call;
  const TVMFFIAny names = call.add(function).to(normfuse_named_arguments);
  const bool is_small = names.type_index == kTVMFFISmallStr;
  const detail::Object owner(is_small ? nullptr : names.v_obj);
  const TVMFFIByteArray bytes = is_small ? TVMFFISmallBytesGetContentByteArray(&names)
                                         : *TVMFFIBytesGetByteArrayPtr(names.v_obj);
  const std::string padded = " " + std::string(bytes.data, bytes.size) + " ";
  return *name && padded.find(" " + std::string(name) + " ") != std::string::npos;
}

inline void norm(void* stream, const DLTensor& x, const Norm& what) {
  const detail::OnStream scope(x.device, stream);
  detail::Call call;
  detail::add_named(detail::add_norm(call.add(&x), what), what);
  detail::add_hint(call, what.prefetch);
  call.to(normfuse_norm);
}

// Two norms, neither with a residual, in one launch.
inline void dual_norm(void* stream, const DLTensor& x1, const Norm& first, const DLTensor& x2,
                      const Norm& second) {
  const detail::OnStream scope(x1.device, stream);
  detail::Call call;
  detail::add_norm(call.add(&x1), first);
  detail::add_norm(call.add(&x2), second);
  detail::add_named(call, first, "1");
  detail::add_named(call, second, "2");
  detail::add_hint(call, first.prefetch, second.prefetch);
  call.to(normfuse_dual_norm);
}

// `saved` is the forward pass's residual_out, or its x if it had no residual.
inline void norm_backward(void* stream, const DLTensor& d_out, const DLTensor& saved,
                          const Gradients& g) {
  const detail::OnStream scope(d_out.device, stream);
  detail::Call call;
  call.add(&d_out, g.d_residual_out, &saved, g.weight, g.rstd, g.d_x, g.d_residual, g.d_weight);
  call.add(g.partials, g.eps, g.multiplier, g.weight_offset, g.saved_scale, int{g.pdl});
  detail::add_named(call, g);
  call.to(normfuse_norm_backward);
}

inline int64_t workspace_bytes(const Limits& limits) {
  detail::Call call;
  return detail::add_limits(call, limits).to(normfuse_workspace_bytes).v_int64;
}

// Must have finished on every rank before any rank makes its first call.
inline void init_workspace(void* stream, const DLTensor& workspace, const Limits& limits) {
  const detail::OnStream scope(workspace.device, stream);
  detail::Call call;
  detail::add_limits(call.add(&workspace), limits).to(normfuse_init_workspace);
}

// The Norm of a plain collective: rows go to `out` as they are.
inline Norm copy_to(const DLTensor& out) {
  Norm copy;
  copy.out = &out;
  copy.flags |= kPassThrough;
  return copy;
}

// One rank of a group. Every rank must make the same calls in the same order, one at a time.
class [[gnu::abi_tag("fields4")]] Communicator {
 public:
  // `workspaces` holds every rank's, as this rank's GPU addresses them. `status` is kMaxRanks
  // words of pinned host memory, for this rank alone. Both must outlive the last call's kernel.
  Communicator(DLDevice device, const Limits& limits, int rank,
               const std::vector<void*>& workspaces, uint32_t* status,
               const RankOptions& options = {})
      : device_(device), rank_(rank), status_(status) {
    detail::Call call;
    detail::add_limits(call.add(device), limits);
    call.add(rank, options.timeout, options.max_sms, options.push_limit, address(status));
    for (const void* workspace : workspaces) call.add(address(workspace));
    function_.reset(call.to(normfuse_make_communicator).v_obj);
    std::fill_n(status, kMaxRanks, 0);
  }

  // Each applies `then` to the rows that the collective leaves on this rank.
  void all_reduce(void* stream, const DLTensor& x, const Norm& then,
                  const CollectiveOptions& options = {}) {
    run(stream, kAllReduce, x, nullptr, then, {}, options);
  }
  void reduce_scatter(void* stream, const DLTensor& x, const Norm& then,
                      const CollectiveOptions& options = {}) {
    run(stream, kReduceScatter, x, nullptr, then, {}, options);
  }
  void all_gather(void* stream, const DLTensor& x, const Norm& then,
                  const CollectiveOptions& options = {}) {
    run(stream, kAllGather, x, nullptr, then, {}, options);
  }
  void all_to_all(void* stream, const DLTensor& x, const Norm& then,
                  const CollectiveOptions& options = {}) {
    run(stream, kAllToAll, x, nullptr, then, {}, options);
  }

  // Gathers rows of [first | second | rest], and normalises the parts that the weights cover.
  void all_gather_dual_norm(void* stream, const DLTensor& x, const DLTensor& gathered,
                            const Norm& first, const Norm& second,
                            const CollectiveOptions& options = {}) {
    run(stream, kAllGather, x, &gathered, first, second, options);
  }

  // Ends this rank's waits, and breaks the communicator. Any thread may call it.
  void abort() {
    if (!has_failed()) status_[rank_] = kAborted;
  }

  // Throws if a kernel has reported a failure. It does not wait: synchronise the stream first.
  void check() {
    if (has_failed())
      all_reduce(nullptr, {}, {});  // a failed communicator refuses every call, and says why
  }

 private:
  bool has_failed() const {
    return std::any_of(status_, status_ + kMaxRanks, [](uint32_t cause) { return cause != 0; });
  }

  static int64_t address(const void* pointer) { return reinterpret_cast<intptr_t>(pointer); }

  void run(void* stream, Collective op, const DLTensor& x, const DLTensor* gathered,
           const Norm& first, const Norm& second, const CollectiveOptions& options) {
    const detail::OnStream scope(device_, stream);
    detail::Call call;
    call.add(int{op}, &x, options.add_in, gathered, options.max_sms);
    detail::add_norm(detail::add_norm(call, first), second);
    for (const int64_t count : options.counts) call.add(count);
    if (options.tag) call.add_named("tag", "", options.tag);
    detail::add_named(call, first, "1");
    detail::add_named(call, second, "2");
    detail::add_hint(call, first.prefetch, second.prefetch);
    call.to(function_);
  }

  DLDevice device_;
  int rank_;
  volatile uint32_t* status_;
  detail::Object function_;
};

}  // namespace host
}  // namespace normfuse
