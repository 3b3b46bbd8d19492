// The casts that make the GEMM's operands, fused with what produces their values: a gather, or the step back
// through an activation. A CTA takes one block of 128 rows of one group, and 128 columns of the input.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "grouped_gemm/epilogue.cuh"
#include "grouped_gemm/group_starts.cuh"
#include "runtime/launch.h"
#include "scaled_gemm/rows.h"
#include "scaled_gemm/sm90/cast_block.cuh"

namespace jfa::scaled::sm90 {

// The input's block, and then one for each part of the preactivation. They are transformed in place.
struct CastShared {
  SharedMaxima maxima;
  SharedBlock blocks[3];

  static size_t bytes(int parts) { return sizeof(SharedMaxima) + (1 + parts) * sizeof(SharedBlock); }
};

JFA_HOST_DEVICE int count_parts(const CastParams& p) {
  return p.has_gradient ? grouped::count_parts(p.gradient.activation) : 0;
}

// Of the blocks of columns, those of one slab come first, then the blocks of rows, then the slabs.
// Returns no rows for a CTA that has no work.
__device__ inline BlockPlace locate_block(const CastParams& p, const grouped::GroupStarts& starts,
                                          unsigned slab_blocks) {
  const int index = blockIdx.x / slab_blocks % p.blocks, slab = blockIdx.x / slab_blocks / p.blocks;
  const int first_column = (slab * slab_blocks + blockIdx.x % slab_blocks) * kBlock;
  if (first_column >= p.width || index >= starts.tile_starts[p.groups]) return {};
  int group = 0;
  for (int after = p.groups; after - group > 1;) {
    const int middle = group + (after - group) / 2;
    (starts.tile_starts[middle] <= index ? group : after) = middle;
  }
  const int first_row = starts.row_starts[group] + (index - starts.tile_starts[group]) * kBlock;
  return {index, first_row, smaller(starts.row_starts[group + 1] - first_row, kBlock), first_column, p.width};
}

__device__ inline BlockPlace in_preactivation(BlockPlace place, int part, int parts) {
  place.first_column += part * place.width;
  place.width *= parts;
  return place;
}

// Starts to copy this thread's square. What lies outside the group or the matrix becomes 0.
__device__ __forceinline__ void start_loading(SharedBlock& block, const void* matrix, const BlockPlace& place,
                                              grouped::Gather gather = {}) {
  int64_t offsets[kSide];
#pragma unroll
  for (int row = 0; row < kSide; ++row) {
    offsets[row] = place.offset(row);
    if (gather.rows && place.holds(row)) {
      const unsigned source = __ldg(gather.rows + place.first_row + square_row() + row);
      offsets[row] = int64_t{smaller<unsigned>(source, gather.source_rows - 1)} * place.width +
                     place.first_column + square_column();
    }
  }
#pragma unroll
  for (int row = 0; row < kSide; ++row) {
    const auto* from = static_cast<const uint16_t*>(matrix) + offsets[row];
    cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*reinterpret_cast<const uint4*>(from),
                                                       block.squares[row][threadIdx.x], place.holds(row));
  }
}

template <class Element>
__device__ __forceinline__ uint4 pack_vector(const float (&x)[kSide]) {
  return {pack_pair<Element>(x[0], x[1]), pack_pair<Element>(x[2], x[3]), pack_pair<Element>(x[4], x[5]),
          pack_pair<Element>(x[6], x[7])};
}

// With u the cotangent of weight * activation(z): replaces u by that product and z by its cotangent, in one
// row of this thread's square. Returns its part of the weight's cotangent.
template <class Element, Activation Function>
__device__ __forceinline__ float step_back(SharedBlock* blocks, int row, float weight) {
  constexpr bool kIsGated = Function == Activation::kSwiglu;
  auto vector = [&](int block) -> uint4& { return blocks[block].squares[row][threadIdx.x]; };
  const uint4 u = vector(0), z = vector(1), values = kIsGated ? vector(2) : uint4{};
  float out[kSide], d_z[kSide], d_values[kSide], d_weight = 0;
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    const float x = value_of<Element>(z, i), cotangent = value_of<Element>(u, i);
    const auto [gate, slope] =
        Function == Activation::kNone ? grouped::ValueAndSlope{x, 1} : grouped::differentiate<Function>(x);
    const float value = kIsGated ? value_of<Element>(values, i) : 1;
    out[i] = weight * (gate * value);
    d_z[i] = weight * cotangent * slope * value;
    d_values[i] = weight * cotangent * gate;
    d_weight = fmaf(cotangent, gate * value, d_weight);
  }
  vector(0) = pack_vector<Element>(out);
  vector(1) = pack_vector<Element>(d_z);
  if (kIsGated) vector(2) = pack_vector<Element>(d_values);
  return d_weight;
}

// Waits for the copies, and steps back in all rows.
template <class Element>
__device__ __forceinline__ void take_gradient(const CastParams& p, const BlockPlace& place,
                                              SharedBlock* blocks) {
  const int own_row = square_row() + threadIdx.x % kSide;  // The one whose weight this thread reads.
  const bool has_row = own_row < place.rows;
  const float own_weight = has_row ? p.gradient.row_weights[place.first_row + own_row] : 0;
  float own_sum = 0;
  cute::cp_async_wait<0>();
  grouped::as_constant<0, int(Activation::kSwiglu)>(int(p.gradient.activation), [&](auto function) {
#pragma unroll 2
    for (int row = 0; row < kSide; ++row) {
      const float weight = __shfl_sync(kWholeWarp, own_weight, row, kSquares);
      float sum = step_back<Element, Activation(decltype(function)::value)>(blocks, row, weight);
#pragma unroll
      for (int distance = 1; distance < kSquares; distance *= 2)
        sum += __shfl_xor_sync(kWholeWarp, sum, distance);
      if (row == threadIdx.x % kSide) own_sum = sum;
    }
  });
  if (has_row && threadIdx.x % kSquares < kSide) {
    p.gradient.d_row_weights[int64_t{place.first_column / kBlock} * p.m + place.first_row + own_row] =
        own_sum;
  }
}

template <class Entry>
__global__ void __launch_bounds__(kCastThreads, Entry::kRow.source == Source::kPlain ? 4 : 2)
    cast_kernel(const __grid_constant__ CastParams p, const int slab_blocks) {
  using Element = ElementOf<Entry::kRow.dtype>;
  constexpr bool kHasGradient = Entry::kRow.source == Source::kActivationGradient;
  extern __shared__ __align__(16) char cast_bytes[];
  auto& shared = *reinterpret_cast<CastShared*>(cast_bytes);
  const grouped::GroupStarts starts(p.group_starts, p.groups);
  asm volatile("griddepcontrol.wait;" ::: "memory");  // For group_starts_kernel.

  for (int group = threadIdx.x; blockIdx.x == 0 && group < p.groups; group += kCastThreads) {
    p.block_counts[group] = starts.tile_starts[group + 1] - starts.tile_starts[group];
  }
  const BlockPlace place = locate_block(p, starts, slab_blocks);
  if (place.rows == 0) return;

  const int parts = kHasGradient ? count_parts(p) : 0;
  start_loading(shared.blocks[0], p.in, place, kHasGradient ? grouped::Gather{} : p.gather);
#pragma unroll 1
  for (int part = 0; part < parts; ++part) {
    start_loading(shared.blocks[1 + part], p.gradient.preactivation, in_preactivation(place, part, parts));
  }
  cute::cp_async_fence();
  kHasGradient ? take_gradient<Element>(p, place, shared.blocks) : cute::cp_async_wait<0>();

#pragma unroll 1
  for (int i = 0; i <= parts; ++i) {
    const bool is_activated = kHasGradient && i == 0;
    const bool is_lhs = kHasGradient ? is_activated : p.wgrad_lhs.values != nullptr;
    const BlockPlace at = i == 0 ? place : in_preactivation(place, i - 1, parts);
    uint4 square[kSide];
#pragma unroll
    for (int row = 0; row < kSide; ++row) {
      square[row] = shared.blocks[i].squares[row][threadIdx.x];
      if (i > 0 && p.gradient.d_preactivation && at.holds(row))
        store_vector(static_cast<Element*>(p.gradient.d_preactivation) + at.offset(row), square[row]);
    }
    if (p.rows.values && !is_activated) cast_rows<Element>(square, at, p.m, p.rows);
    if (const CastResult result = is_lhs ? p.wgrad_lhs : p.wgrad_rhs; result.values) {
      cast_transposed<Element>(square, at, /*has_one_scale=*/!is_lhs, result, shared.blocks[i],
                               shared.maxima);
    }
  }
}

template <class Entry>
cudaError_t launch_cast(const CastParams& p, const Plan& plan, cudaStream_t stream) {
  const grouped::Schedule blocks_of_rows{.groups = p.groups, .max_rows = kBlock};
  JFA_RETURN_IF_ERROR(launch(grouped::group_starts_kernel, {.ctas = 1, .threads = kWarpThreads}, stream,
                             p.group_sizes, p.m, blocks_of_rows, 0,
                             grouped::GroupStarts(p.group_starts, p.groups)));
  const int slab_blocks = plan.setting("slab_blocks");
  const LaunchShape shape{
      .ctas = p.blocks * round_up(divide_up(p.width, kBlock), slab_blocks),
      .threads = kCastThreads,
      .shared_bytes = CastShared::bytes(count_parts(p)),
      .overlaps_previous = true,
  };
  return launch(cast_kernel<Entry>, shape, stream, p, slab_blocks);
}

}  // namespace jfa::scaled::sm90
