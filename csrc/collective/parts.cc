#include "collective/parts.h"

namespace normfuse {
namespace {

// The columns of a 2-D tensor from `column` on, or a whole 1-D one.
View view_of(const Tensor& tensor, int64_t column = 0) {
  if (tensor.elements == 0) return {};
  if (tensor.dims() == 0 || tensor.elements == 1) return {tensor.data, 0, 0, 0};
  const int64_t step = tensor.width() > 1 ? tensor.column_stride() : 0;
  const int64_t row_stride = tensor.dims() == 2 && tensor.size(0) > 1 ? tensor.stride(0) : 0;
  return {tensor.data + column * step * tensor.bytes(), 0, row_stride, step};
}

Job job_for(const Request& request, const Tensor& x, int64_t width) {
  Job job = request.job(x, width);
  request.for_each([&](const auto& row, const Tensor& tensor) {
    View& view = job.*row.view = view_of(tensor);
    if (row.shape == Shape::kPerRow) std::swap(view.inner, view.column);  // it runs down the rows
  });
  return job;
}

}  // namespace

int plan_parts(Plan& plan, const CollectiveRequest& r) {
  const int64_t width = r.x.width();
  plan.rows = width ? static_cast<int32_t>(r.rows) : 0;
  if (plan.rows) std::copy_n(r.first_row, kMaxRanks + 1, plan.first_row);
  plan.add_in = view_of(r.add_in);

  Request copy_only;
  copy_only.eps = 0;
  copy_only.flags = kPassThrough | (r.first.flags & kSchedulingFlags);
  const Request* requests[] = {&r.first, &r.second, &copy_only};
  const int64_t first = r.is_dual() ? r.first.weight.elements : width,
                second = r.second.weight.elements;
  const int64_t rest = width - first - second;
  // Clusters are sized for the widest part, so a narrow second one carries the rest for nothing.
  const bool carries = second > 0 && second % kVector == 0 && second + rest <= first &&
                       first <= kMaxThreads * kVector;
  const int64_t widths[] = {first, second, carries ? 0 : rest};

  int count = 0;
  int64_t column = 0;
  for (int i = 0; i < kMaxParts; column += widths[i++]) {
    if (widths[i] == 0) continue;
    Part& part = plan.parts[count++];
    part.job = job_for(*requests[i], r.x, widths[i]);
    part.job.x = view_of(r.x, column);
    part.copy = view_of(r.gathered, column);
    part.columns = part.job.width + static_cast<int32_t>(i == 1 && carries ? rest : 0);
    part.first_vector = plan.row_vectors;
    plan.row_vectors += divide_up(part.columns, kVector);
  }

  // An owner relays plain sums, unless it alone has the residual: then it relays y.
  plan.owner_job = copy_only.job(r.x, width);
  if (r.is_sharded() && count) {
    Job& job = plan.parts[0].job;
    plan.owner_job = job;
    plan.owner_job.set_flags(job.get_flags() & ~kEveryRankFlags);
    job.set_flags((job.get_flags() & (kEveryRankFlags | kSchedulingFlags)) | kPassThrough);
  }
  return std::max(count, 1);
}

}  // namespace normfuse
