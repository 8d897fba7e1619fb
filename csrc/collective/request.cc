#include "collective/request.h"

#include <numeric>

namespace normfuse {

CollectiveRequest::CollectiveRequest(Arguments& arguments, const Limits& limits, int rank,
                                     DLDevice device)
    : op(static_cast<Collective>(arguments.integer({"op"}, kAllReduce, kAllToAll))),
      x(arguments.tensor({"x"})),
      add_in(arguments.optional_tensor({"add_in"})),
      gathered(arguments.optional_tensor({"gathered"})),
      prefetch(arguments),
      max_sms(static_cast<int>(arguments.integer({"max_sms"}, 0, INT32_MAX))) {
  first.read(arguments, x, gathered ? "1" : "", "1", kCollectiveOptions);
  second.read(arguments, x, "2", "2", kCollectiveOptions);
  if (auto named = arguments.named({"tag"})) tag = named->integer({"tag"}, INT64_MIN, INT64_MAX);
  x.expect_device(device);
  x.expect_dtype(only(limits.dtype));
  if (x.dims() != 2)
    raise(kValueError, "x has shape ", x.shape(), ", but must have two dimensions");
  if (x.width() > limits.hidden) {
    raise(kValueError, "x has width ", x.width(),
          ", but the communicator was made for hidden=", limits.hidden);
  }
  if (op != kAllReduce && op != kReduceScatter)
    first.expert_index.expect_absent("except in an all-reduce or a reduce-scatter");
  const Sizes given = first.source_shape(x);
  if (given.count != 2) {
    raise(kValueError, first.expert_index.name, " has shape ", first.expert_index.shape(),
          ", but must have two dimensions");
  }
  split_rows(arguments, limits, rank, given.at[0]);

  if (op != kReduceScatter) add_in.expect_absent("except in a reduce-scatter");
  if (op != kAllGather) gathered.expect_absent("except in an all-gather");
  if (is_sharded() && (op != kAllReduce || (!first.residual && !first.residual_out))) {
    raise(kValueError, "a sharded residual needs an all-reduce and a residual");
  }

  const int64_t own[] = {first_row[rank + 1] - first_row[rank], x.width()},
                whole[] = {rows, x.width()};
  const Sizes shape = {op == kReduceScatter ? own : whole, 2};
  result_rows = shape.rows();
  OverlapCheck overlaps;
  overlaps.reads(x);
  overlaps.reads(add_in);
  if (is_dual()) {
    gathered.expect(device, only(x.dtype), shape);
    check_dual(overlaps);
  } else {
    second.for_each(
        [](const auto&, const Tensor& unused) { unused.expect_absent("without a dual norm"); });
    add_in.expect(device, only(x.dtype), shape);
    first.check(x, shape, is_sharded() ? Sizes{own, 2} : shape, Function::kCollective);
    // In an all-to-all, one cluster writes a row that another has yet to send.
    first.add_to(overlaps, op == kAllToAll ? nullptr : &x);
  }
  overlaps.run();
}

void CollectiveRequest::split_rows(Arguments& arguments, const Limits& limits, int rank,
                                   int64_t x_rows) {
  const int ranks = limits.ranks, given = arguments.remaining();
  int64_t counts[kMaxRanks];
  if (given) {
    if (op == kAllToAll) raise(kValueError, "an all-to-all takes no counts");
    if (given != ranks)
      raise(kValueError, "counts has ", given, " entries, but there are ", ranks, " ranks");
    for (int i = 0; i < ranks; ++i) counts[i] = arguments.integer({"a count"}, 0, 1 << 30);
  } else {
    for (int i = 0; i < ranks; ++i)
      counts[i] = op == kAllGather ? x_rows : x_rows / ranks + (i < x_rows % ranks);
  }
  rows = std::accumulate(counts, counts + ranks, int64_t{0});
  const int64_t expected = op == kAllGather ? counts[rank] : rows;
  if (x_rows != expected)
    raise(kValueError, "x has ", x_rows, " rows, but counts ", Sizes{counts, ranks}, " needs ",
          expected);
  if (op == kAllToAll && rows % ranks)
    raise(kValueError, "x has ", rows, " rows, but needs a multiple of the ", ranks, " ranks");
  if (rows > limits.max_tokens) {
    raise(kValueError, "the call has ", rows,
          " rows, but the communicator was made for max_tokens=", limits.max_tokens);
  }
  for (int i = 0; i < ranks; ++i) first_row[i + 1] = first_row[i] + static_cast<int32_t>(counts[i]);
}

void CollectiveRequest::check_dual(OverlapCheck& overlaps) {
  overlaps.writes(gathered);
  int64_t column = 0;
  for (int i = 0; i < 2; ++i) {
    const Request& request = i ? second : first;
    request.weight.expect_given();
    request.for_each([](const auto& row, const Tensor& tensor) {
      if (row.refused_by & bit(Function::kDual)) tensor.expect_absent("in a dual norm");
    });
    const int64_t shape[] = {rows, request.weight.elements};
    if (column + shape[1] > x.width()) {
      raise(kValueError, "the weights cover ", column + shape[1], " columns, but x has width ",
            x.width());
    }
    request.check(x, {shape, 2}, {shape, 2}, Function::kCollective);
    const Tensor& out = request.out;
    // A norm's output may be its own columns of `gathered`.
    const bool in_gathered =
        out.elements &&
        out.data == gathered.data + column * gathered.column_stride() * gathered.bytes() &&
        (rows == 1 || out.stride(0) == gathered.stride(0)) &&
        (shape[1] == 1 || out.stride(1) == gathered.stride(1));
    request.add_to(overlaps, nullptr, !in_gathered);
    column += shape[1];
  }
}

}  // namespace normfuse
