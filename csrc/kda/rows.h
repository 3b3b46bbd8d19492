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

}  // namespace jfa::kda
