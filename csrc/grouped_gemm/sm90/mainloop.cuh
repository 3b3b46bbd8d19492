// One warpgroup sums one tile.
#pragma once

#include "grouped_gemm/sm90/loads.cuh"

namespace jfa::grouped::sm90 {

// WGMMA's descriptor of one slice of a matrix of the first stage, moved on by `bytes` to another stage.
template <bool SumsOverRows, class SharedMatrix>
__device__ __forceinline__ uint64_t describe(SharedMatrix& matrix, int slice, uint32_t bytes) {
  cute::GmmaDescriptor descriptor;
  if constexpr (SumsOverRows) {
    descriptor.desc_ = jfa::sm90::detail::descriptor(matrix.columns(), 0);
    bytes += slice * kSliceTerms * kBoxWidth * sizeof(uint16_t);
  } else {
    descriptor.desc_ = jfa::sm90::detail::descriptor(matrix.rows(), 0);
    bytes += slice * kSliceTerms * sizeof(uint16_t);
  }
  descriptor.reg32_[0] += bytes >> 4;
  return descriptor;
}

// Starts one WGMMA for each panel, on one slice of the ring's `item`.
template <class C, int Rows>
__device__ __forceinline__ void start_slice(Sums<Rows>& sums, Shared<C>& shared, uint32_t item, int slice,
                                            bool accumulate = true) {
  using enum cute::SM90::GMMA::Major;
  constexpr bool kRhsByRows = C::kForm != Form::kTransposedProduct, kLhsByRows = C::kOuter;
  using Wgmma = typename jfa::sm90::detail::Atoms<typename C::Element, Rows, kRhsByRows ? MN : K,
                                                  kLhsByRows ? MN : K>::FromShared;
  auto& first = shared.stages[0];
  const uint32_t bytes = shared.ring.stage(item) * sizeof(first);
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    jfa::sm90::detail::multiply<Wgmma>(
        sums[panel], std::make_index_sequence<Rows / 2>(), accumulate,
        describe<kRhsByRows>(first.rhs[0], slice, bytes + panel * sizeof(first.rhs[0])),
        describe<kLhsByRows>(first.lhs, slice, bytes));
  }
}

// Sums the tile whose steps are the ring's items from `item` on, then offers the tensor cores to the other
// consumer.
template <class C, int Rows>
__device__ __forceinline__ void sum_tile(Sums<Rows>& sums, Shared<C>& shared, int consumer, const Tile& tile,
                                         uint32_t item) {
  const uint32_t last_item = item + count_steps(tile) - 1;

  // The first step overwrites the sums, and skips the slices that hold only padding.
  const int first_slice = C::kOuter ? smaller(count_padding_terms(tile) / kSliceTerms, kSlices - 1) : 0;
  shared.ring.wait(item);
  cute::warpgroup_arrive();
  start_slice(sums, shared, item, first_slice, /*accumulate=*/false);
  cute::warpgroup_commit_batch();
#pragma unroll(C::kOuter ? 1 : kSlices)
  for (int slice = first_slice + 1; slice < kSlices; ++slice) {
    cute::warpgroup_arrive();
    start_slice(sums, shared, item, slice);
    cute::warpgroup_commit_batch();
  }

#pragma unroll 1
  while (item != last_item) {
    shared.ring.wait(++item);
    cute::warpgroup_arrive();
    start_slice(sums, shared, item, 0);
    cute::warpgroup_commit_batch();
    // One slice keeps the tensor cores busy while the previous stage goes back to be refilled.
    cute::warpgroup_wait<1>();
    shared.ring.release_in_cluster(item - 1, kClusterBlocks);
#pragma unroll
    for (int slice = 1; slice < kSlices; ++slice) start_slice(sums, shared, item, slice);
    cute::warpgroup_commit_batch();
  }

  if (lane_index() == 0) shared.tensor_cores_free[1 - consumer].arrive();
  wait_wgmma<0>(sums);
  shared.ring.release_in_cluster(item, kClusterBlocks);
}

}  // namespace jfa::grouped::sm90
