// What is known of a program before it runs: its baked inputs, and all that only rearranges them.
#pragma once

#include <cstddef>
#include <map>
#include <vector>

#include "base/half.h"
#include "mil/ir.h"

namespace ane::mil {

struct BakedInput {
  const Half* values;  // Row-major, with `row_stride` elements from one run of the last axis to the next.
  size_t row_stride;
  bool is_int8;  // Whether a convolution's weights are rounded to int8, with a scale for each output channel.
};

class BakedValues {
 public:
  // `inputs` is keyed by position in the signature.
  BakedValues(const Program& program, const std::map<size_t, BakedInput>& inputs);

  bool Has(ValueId id) const { return sources_.contains(id); }
  bool IsInt8(ValueId id) const { return sources_.at(id).is_int8; }
  // Whether every `conv` has such a value as its weight.
  bool HasAllFilters() const;

  // The elements, row-major.
  std::vector<Half> Dense(ValueId id) const;
  // Likewise, with the last two axes exchanged.
  std::vector<Half> Transposed(ValueId id) const;

 private:
  const Program& program_;
  std::map<ValueId, BakedInput> sources_;  // For each value, the first input that it comes from.
};

}  // namespace ane::mil
