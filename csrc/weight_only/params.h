// The arguments of a grouped product of 16-bit rows and 8-bit weights.
#pragma once

#include "grouped_gemm/params.h"

namespace jfa::weight_only {

constexpr int kScaleBlock = 128;  // The side of a square of weights that share a scale.
constexpr int kAlignment = 16;    // K and `product.n` are multiples of this.

struct Params {
  grouped::Params
      product;         // Forward or dgrad, with rhs in float8_e4m3fn. It neither gathers nor has a gradient.
  bool transposes;     // Whether rhs is [G, N, K].
  const float* scale;  // One for each block of rhs, with the same order of axes.
};

}  // namespace jfa::weight_only
