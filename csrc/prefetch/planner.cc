#include "prefetch/planner.h"

#include <algorithm>

namespace normfuse {
namespace {

// A kernel cannot end before its requests are under way, so too many cost more than they save.
constexpr int64_t kLeastBytes = 2 << 20, kMostBytes = 5 << 20, kPartOfTensor = 6;
constexpr int64_t kMostSpan = 64 << 20;  // that the pieces are spread over

// A larger call keeps the bus busy by itself, and the memory does not bound a GEMM of more tokens.
bool is_decoding(int64_t rows, int64_t width) {
  constexpr int kWidestHead = 512;  // such rows come many to a token
  if (width <= kWidestHead) return rows * width <= 1 << 19;
  return rows <= std::min<int64_t>(128, width / 32) && rows * width <= 1 << 20;
}

// The distance between a matrix's rows, or its columns if it is transposed.
int64_t row_bytes(const Tensor& tensor) {
  int64_t stride = 0;
  for (int dim = std::max(tensor.dims() - 2, 0); dim < tensor.dims(); ++dim)
    stride = std::max(stride, tensor.size(dim) > 1 ? std::abs(tensor.stride(dim)) : 0);
  return stride * tensor.bytes();
}

int ctas_of(const Launch& launch) { return launch.grid[0] * launch.grid[1] * launch.grid[2]; }

}  // namespace

Prefetch::Prefetch(const Arguments& arguments) {
  auto given = arguments.named({"prefetch"});
  try {
    if (given) tensor_ = given->tensor({"prefetch"});
  } catch (const Error& error) {
    // A tensor that no kernel could read, such as a view of freed storage, is only a useless hint.
    if (std::string_view(error.kind) != kValueError) throw;
  }
}

bool Prefetch::helps(const Gpu& gpu, int64_t rows, int64_t width) const {
  if (!tensor_.elements || !gpu.target.prefetches || !is_decoding(rows, width)) return false;
  const DLDevice device = tensor_.raw->device;
  // Most of what lies between the elements of a sparser tensor would never be read.
  const bool is_dense =
      (tensor_.end_byte - tensor_.first_byte) / tensor_.bytes() <= 2 * uint64_t(tensor_.elements);
  return is_dense && device.device_type == gpu.device.device_type &&
         device.device_id == gpu.device.device_id;
}

Hint Prefetch::on_more_ctas(Launch& launch, int dimension, int most_ctas) const {
  const int64_t step = int64_t{launch.grid[0]} * (dimension == 2 ? launch.grid[1] : 1);
  if (step > most_ctas) return {};
  Launch grown = launch;
  grown.grid[dimension] += divide_up(kCtas, step);
  if (ctas_of(grown) > most_ctas) return {};
  const Hint hint = plan(grown, step * launch.grid[dimension], kCtas);
  if (hint.lines) launch = grown;
  return hint;
}

Hint Prefetch::on_own_ctas(const Launch& launch) const { return plan(launch, 0, ctas_of(launch)); }

// A GEMM's CTAs each read their own part of a weight, all at once. So the pieces are spread over
// it, and start rows where they can: what is read much later would have left the L2 by then.
Hint Prefetch::plan(const Launch& launch, int first_cta, int ctas) const {
  constexpr int kPieceBytes = kPieceLines * kLineBytes;
  const uint64_t start = (tensor_.first_byte + kLineBytes - 1) / kLineBytes * kLineBytes;
  const int64_t span = std::clamp<int64_t>(tensor_.end_byte - start, 0, kMostSpan);
  // An FP8 GEMM starts later, and leaves time for more.
  const int64_t least = tensor_.bytes() == 1 ? kMostBytes : kLeastBytes;
  const int64_t wanted = std::clamp(span / kPartOfTensor, least, kMostBytes);
  const int pieces = std::min(span, wanted * std::min(ctas, kCtas) / kCtas) / kPieceBytes;
  if (pieces == 0) return {};
  const int64_t spacing = span / pieces, row = row_bytes(tensor_);
  const bool starts_rows = row >= kPieceBytes && row <= spacing && row % kLineBytes == 0;
  const int64_t step = starts_rows ? row : kLineBytes;
  return {reinterpret_cast<const char*>(start),
          static_cast<uint32_t>(spacing / step * step),
          pieces * kPieceLines,
          divide_up(pieces, ctas) * kPieceLines,
          first_cta,
          static_cast<int>(launch.grid[0]),
          static_cast<int>(launch.grid[0] * launch.grid[1])};
}

}  // namespace normfuse
