// The grid of the kernels before and after a fused backward kernel. They are bound by memory.
#pragma once

#include "attention/backward/dq_accumulator.cuh"

namespace jfa::attention {

constexpr int kSpanThreads = 4 * kSpanSlots;

// The span that a CTA takes. Heads vary fastest, as in memory. The batch goes backwards: what the next kernel
// reads first is then written last, and what the previous one wrote last is read first, while it is still in
// L2.
struct SlotSpan {
  int batch, head, first_slot;

  JFA_HOST_DEVICE static int per_head(const Problem& problem) {
    return divide_up(slot_count(problem.queries), kSpanSlots);
  }

  static int count(const Problem& problem) { return problem.batch * problem.heads() * per_head(problem); }

  __device__ explicit SlotSpan(const Problem& problem) {
    const unsigned index = gridDim.x - 1 - blockIdx.x, span = index / problem.heads();
    head = index % problem.heads();
    batch = span / per_head(problem);
    first_slot = span % per_head(problem) * kSpanSlots;
  }
};

}  // namespace jfa::attention
