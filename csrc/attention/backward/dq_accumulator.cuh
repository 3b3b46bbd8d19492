// dQ sums over keys, so every tile of a fused backward kernel has a share in it. The shares are added to a
// float32 accumulator in the workspace, which stays mostly in L2. Only this file knows its layout.
#pragma once

#include "arch/fragment.cuh"
#include "attention/workspace.h"

namespace jfa::attention {

// A span of a head's slots is the unit in which the accumulator is zeroed and converted.
constexpr int kSpanSlots = 64;
static_assert(kSlotMargin % kSpanSlots == 0);

// Not counting the margin. What is added there is never read, so it is neither zeroed nor converted.
JFA_HOST_DEVICE int spans_per_head(int queries) {
  return divide_up(slot_count(queries) - kSlotMargin, kSpanSlots);
}

// The order of a piece's values in memory, chosen so that one atomic addition by a warp covers whole cache
// lines.
enum class PieceOrder {
  kByThread,  // [thread, value], for Hopper, which adds a thread's four values at once.
  kByValue,   // [value, thread], for GPUs that add one.
};

// The kernels make dQ transposed, and the accumulator keeps it as their registers hold it:
//
//   [B H G, Dim / 16 slices, slots / 8, piece]
//
// A slice is 16 rows of dQ^T, and a piece is one warp's fragment of 16 rows and 8 slots.
template <int Dim, PieceOrder Order>
class DqAccumulator {
 public:
  static constexpr int kSlices = Dim / kWarpRows;

  __device__ DqAccumulator(const Problem& problem, const BackwardWorkspace& workspace)
      : first_(workspace.dq_accumulator), slots_(slot_count(problem.queries)) {}

  // `head` indexes [B, H, G]. The pieces of the following slots come next in memory.
  __device__ float* address(int64_t head, int slice, int slot) const {
    return first_ + ((head * kSlices + slice) * slots_ + slot) * kWarpRows;
  }

  __device__ int64_t slice_stride() const { return int64_t{slots_} * kWarpRows; }

  // Adds a warp's fragment at an address(), straight from its registers.
  template <int Queries>
  __device__ __forceinline__ static void add(float* to, const Fragment<Queries>& share) {
    if constexpr (Order == PieceOrder::kByThread) {
      to += lane_index() * 4;
#pragma unroll
      for (int j = 0; j < Queries / 8; ++j) {
        const float* own = share.values + 4 * j;
        asm volatile(
            "red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to + j * 4 * kWarpThreads),
            "f"(own[0]), "f"(own[1]), "f"(own[2]), "f"(own[3])
            : "memory");
      }
    } else {
#pragma unroll
      for (int j = 0; j < Queries / 2; ++j)
        add_atomically(to + lane_index() + j * kWarpThreads, share.values[j]);
    }
  }

  // Zeroes a span, by a CTA of 4 threads for each slot.
  __device__ __forceinline__ void zero_span(int64_t head, int first_slot) const {
    if (first_slot + threadIdx.x / 4 >= slots_) return;
    float4* own = reinterpret_cast<float4*>(address(head, 0, first_slot)) + threadIdx.x;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) own[slice * slice_stride() / 4] = {};
  }

  // Zeroes `count` slots in each of `heads` heads, by a warp.
  __device__ void zero_slots(int64_t first_head, int heads, int first_slot, int count) const {
    float4* vectors = reinterpret_cast<float4*>(address(first_head, 0, first_slot));
#pragma unroll 1
    for (int slice = 0; slice < heads * kSlices; ++slice, vectors += int64_t{slots_} * 4) {
#pragma unroll 4
      for (int i = lane_index(); i < count * 4; i += kWarpThreads) vectors[i] = {};
    }
  }

  // Scales 8 slots, rounds them and writes them to d_query, by a warp. It has `Columns` in flight at a time.
  template <class Element, int Columns>
  __device__ __forceinline__ void convert(const BackwardParams& params, int batch, int head,
                                          int first_slot) const {
    const Problem& problem = params.problem;
    const float* pieces = address(batch * problem.heads() + head, 0, first_slot);
    const int query = first_slot + fragment_row(0) - slot_shift(query_length(problem, batch));
    Element* row = static_cast<Element*>(params.d_query) +
                   ((int64_t{batch} * problem.queries + query) * problem.heads() + head) * problem.key_dim;
    const int width = Range{0, problem.queries}.contains(query) ? problem.key_dim : 0;

#pragma unroll 1
    for (int column = 0; column < Dim; column += Columns) {
      uint32_t words[Columns / 8];
#pragma unroll
      for (int i = 0; i < Columns / kWarpRows; ++i) {
        const float4 own = load_piece(pieces + (column / kWarpRows + i) * slice_stride());
        words[2 * i] = pack_pair<Element>(problem.scale * own.x, problem.scale * own.y);
        words[2 * i + 1] = pack_pair<Element>(problem.scale * own.z, problem.scale * own.w);
      }
#pragma unroll
      for (uint32_t& word : words) asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
      store_words<Columns>(row + column, width - column, [&](int j) { return words[j]; });
    }
  }

 private:
  // This thread's four values.
  __device__ __forceinline__ static float4 load_piece(const float* piece) {
    if constexpr (Order == PieceOrder::kByThread) {
      return __ldcs(reinterpret_cast<const float4*>(piece) + lane_index());
    } else {
      const float* own = piece + lane_index();
      return {__ldcs(own), __ldcs(own + kWarpThreads), __ldcs(own + 2 * kWarpThreads),
              __ldcs(own + 3 * kWarpThreads)};
    }
  }

  float* first_;
  int slots_;
};

}  // namespace jfa::attention
