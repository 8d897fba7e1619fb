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

Job job_for(const Request& request, const CollectiveRequest& r, int64_t width) {
  Job job = request.job(r.x, r.result_rows, width);
  job.place.inner = 1 << kPlaceShift;
  request.for_each([&](const auto& row, const Tensor& tensor) {
    View& view = job.*row.view = view_of(tensor);
    if (row.shape == Shape::kPerRow) std::swap(view.inner, view.column);  // it runs down the rows
  });
  return job;
}

// How many of the columns after the second norm's its part copies too. Clusters are sized for the
// widest part, so it takes them all if it is then no wider than the first, and else an even share.
int64_t carried_columns(int64_t first, int64_t second, int64_t rest) {
  if (second == 0 || second % kVector) return 0;
  const int64_t share = std::max<int64_t>(rest - second, 0) / (2 * kVector) * kVector;
  const int64_t carried = second + rest <= first ? rest : share;
  // A cluster that loops does so over its job's columns alone.
  return std::max(first, rest - carried) <= kMaxThreads * kVector ? carried : 0;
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
  const int64_t rest = width - first - second, carried = carried_columns(first, second, rest);
  const int64_t widths[] = {first, second, rest - carried};
  const int64_t columns[] = {first, second + carried, rest - carried};

  int count = 0;
  int64_t column = 0;
  for (int i = 0; i < kMaxParts; column += columns[i++]) {
    if (widths[i] == 0) continue;
    Part& part = plan.parts[count++];
    part.job = job_for(*requests[i], r, widths[i]);
    part.job.x = view_of(r.x, column);
    part.copy = view_of(r.gathered, column);
    part.columns = static_cast<int32_t>(columns[i]);
    part.first_vector = plan.row_vectors;
    plan.row_vectors += divide_up(part.columns, kVector);
  }

  // An owner relays plain sums, unless it alone has the residual: then it relays y.
  plan.owner_job = copy_only.job(r.x, r.rows, width);
  if (r.is_sharded() && count) {
    Job& job = plan.parts[0].job;
    plan.owner_job = job;
    plan.owner_job.set_flags(job.get_flags() & ~kEveryRankFlags);
    job.set_flags((job.get_flags() & (kEveryRankFlags | kSchedulingFlags)) | kPassThrough);
  }
  return std::max(count, 1);
}

}  // namespace normfuse
