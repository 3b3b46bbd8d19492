// The columns of the table of quantising kernels. kernels.cmake has the rows.
#pragma once

#include "runtime/dtype.h"
#include "runtime/gpu.h"

namespace jfa::quantize {

enum class Kind {
  kHeld,         // A team of up to a CTA's threads holds a block in its registers.
  kChunked,      // Several CTAs share a larger block.
  kTransposing,  // A CTA holds a square block, and writes it both ways.
};

struct Row {
  Family family;
  DType dtype;  // Of x.
  Kind kind;
  int thread_runs;  // How many runs a thread holds.
};

}  // namespace jfa::quantize
