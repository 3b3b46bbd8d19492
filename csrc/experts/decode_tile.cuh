// What the decoding kernels for 16-bit and 8-bit weights share: a CTA's choices, its epilogue, and the
// launches.
//
// There is a CTA for each choice and each tile of columns. That of an expert's first choice serves the next
// seven too, whose CTAs leave at once. Its warps share out the depth, and add their sums in a fixed order.
//
// On Hopper the second product's CTAs start while the first's finish, and load weights until their input is
// ready. So the memory does not fall idle between the two.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "experts/params.h"
#include "experts/rows.h"
#include "experts/sm80/vector.cuh"
#include "grouped_gemm/gating.cuh"
#include "runtime/host_device.h"
#include "runtime/launch.h"

namespace jfa::experts {

using namespace experts::sm80;

constexpr int kWarps = 8;
constexpr int kSlots = 8;  // The choices that a CTA serves.
constexpr int kStep = 16;  // The depth of one mma.

template <class Element>
using Mma = std::conditional_t<std::is_same_v<Element, cutlass::half_t>, cute::SM80_16x8x16_F32F16F16F32_TN,
                               cute::SM80_16x8x16_F32BF16BF16F32_TN>;

// Lists `own` and the next choices of its expert, or none if an earlier choice's CTA serves it. By one warp.
__device__ inline void find_choices(int (&slots)[kSlots], const int32_t* experts, int count, int own) {
  if (lane_index() < kSlots) slots[lane_index()] = -1;
  __syncwarp();
  const int expert = experts[own];
  int earlier = 0, found = 0;
  for (int choice = lane_index(); choice - lane_index() < count; choice += kWarpThreads) {
    const bool is_peer = choice < count && experts[choice] == expert;
    earlier += __popc(__ballot_sync(kWholeWarp, is_peer && choice < own));
    const unsigned later = __ballot_sync(kWholeWarp, is_peer && choice >= own);
    const int slot = found + __popc(later & ((1u << lane_index()) - 1));
    if (is_peer && choice >= own && slot < kSlots && earlier % kSlots == 0) slots[slot] = choice;
    found += __popc(later);
  }
}

// The columns of the result that a CTA makes. A gated tile has the gate in its first half.
JFA_HOST_DEVICE int tile_width(const DecodeProduct& p, int tile_n) {
  return p.gating.is_gated ? tile_n / 2 : tile_n;
}

template <class Entry>
constexpr bool kOverlaps = Entry::kRow.family == Family::kSm90;

template <class Entry>
__device__ __forceinline__ void wait_for_previous_kernel() {
  if constexpr (kOverlaps<Entry>) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// The first thing that a kernel does.
template <class Entry>
__device__ __forceinline__ const DecodeProduct& begin_product(const DecodeParams& params, bool is_first) {
  if (is_first) {
    // Whatever the second product reads early is ready after this wait.
    wait_for_previous_kernel<Entry>();
    if constexpr (kOverlaps<Entry>) asm volatile("griddepcontrol.launch_dependents;");
  }
  return is_first ? params.up : params.down;
}

// By the whole CTA, once each warp has stored its sums. Their rows have one value of padding.
template <class Entry, int Shares, int Pitch>
__device__ __forceinline__ void write_tile(const DecodeProduct& p,
                                           const float (&partial_sums)[Shares][kSlots][Pitch],
                                           const int (&slots)[kSlots], int expert, bool has_expert,
                                           int first_column) {
  using Element = ElementOf<Entry::kRow.dtype>;
  const int width = tile_width(p, Entry::kRow.tile_n);
  const int64_t stride = p.gating.is_gated ? 2 * p.width : p.width;
  __syncthreads();
  wait_for_previous_kernel<Entry>();  // Even with nothing to multiply, it must not end before that one.

  for (int i = threadIdx.x; i < kSlots * width; i += kWarps * kWarpThreads) {
    const int slot = i / width, in_tile = i % width, column = first_column + in_tile;
    if (slots[slot] < 0 || column >= p.width) continue;
    auto preactivation = [&](int half) {
      float z = 0;
#pragma unroll
      for (int each = 0; each < Shares; ++each) z += partial_sums[each][slot][half * width + in_tile];
      if (p.bias && has_expert)
        z += float(static_cast<const Element*>(p.bias)[expert * stride + half * p.width + column]);
      return z;
    };
    float out[1] = {preactivation(0)};
    grouped::apply_function(p.gating, out);
    if (p.gating.is_gated) out[0] *= preactivation(1);
    static_cast<Element*>(p.out)[int64_t{slots[slot]} * p.width + column] = Element(out[0]);
  }
}

template <class Entry>
cudaError_t launch_both(void (*kernel)(DecodeParams, bool), size_t shared_bytes, const DecodeParams& p,
                        cudaStream_t stream) {
  for (const bool is_first : {true, false}) {
    const DecodeProduct& product = is_first ? p.up : p.down;
    const LaunchShape shape{
        .ctas = p.num_choices * divide_up(product.width, tile_width(product, Entry::kRow.tile_n)),
        .threads = kWarps * kWarpThreads,
        .shared_bytes = shared_bytes,
        .overlaps_previous = kOverlaps<Entry>,
    };
    JFA_RETURN_IF_ERROR(launch(kernel, shape, stream, p, is_first));
  }
  return cudaSuccess;
}

}  // namespace jfa::experts
