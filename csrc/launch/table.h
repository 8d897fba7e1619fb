// The rows of the generated tables of operands and formats. python/normfuse/spec explains them.
#pragma once

#include "launch/tensor.h"

namespace normfuse {

enum class Shape : uint8_t {
  kRows,
  kColumns,
  kPerRow,
  kOne,
  kChoices,
  kTokens,
  kTable,
  kPositions,
  kPairs,
  kValues,
  kScales,
  kScratch
};
enum class Domain : uint8_t { kFinite, kNotNegative, kStaticScale, kSwitch, kCount };
enum class Function : uint8_t { kNorm, kDual, kCollective };

// One row refers to another by its index, or by one of these.
constexpr int kNoOperand = -1, kSource = -2;

struct OperandRow {
  const char* name;
  int needs;
  uint32_t refused_by, families;  // sets
  Flags given_flag;
  bool by_owner, positional;
};

template <class Values, class Parameters>
struct TensorRow : OperandRow {
  Tensor Values::* value;
  View Parameters::* view;  // null if the job has none
  Shape shape;
  int like, replaces;
  uint32_t dtypes;  // a set
  Flags wide_flag;
  bool written, required, is_vectorized;
};

template <class Values, class Parameters>
struct ScalarRow : OperandRow {
  const char *label, *suffixes;
  double Values::* value;
  float Parameters::* field;  // null if the job has none
  Domain domain;
  double default_value;
};

struct Format {
  const char* name;
  Flags flag;
  uint32_t elements, fnuz_elements, scale_dtypes;  // sets
  int groups[3];                                   // zero after the last
  double least_scale;
  uint32_t takes;  // a set of kFormatOperands
};

struct ForwardOperands;

struct FormatOperand {
  const char* name;
  bool (*is_given)(const ForwardOperands&);
};

}  // namespace normfuse
