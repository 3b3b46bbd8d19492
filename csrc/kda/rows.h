// The columns of KDA's tables of kernels. kernels.cmake has the rows.
#pragma once

#include "runtime/dtype.h"
#include "runtime/gpu.h"

namespace jfa::kda {

enum class Pass { kForward, kBackward };

// A row stands for all the kernels of a pass. Each pass has a type, and so a table, of its own.
template <Pass>
struct Row {
  Family family;
  DType dtype;
  int key_dim;  // Exactly that of keys and values. Python pads narrower heads with zeros.
};

using ForwardRow = Row<Pass::kForward>;
using BackwardRow = Row<Pass::kBackward>;

// The forward pass over a few tokens, in one kernel.
struct DecodeRow {
  Family family;
  DType dtype;
  int key_dim;
  int cta_values;  // The columns of a state that one CTA takes.
  int max_tokens;
};

// Both passes of the layer's convolution.
struct ConvolutionRow {
  Family family;
  DType dtype;
  int taps;
};

}  // namespace jfa::kda
