// One consumer accumulates one tile over GEMM-K.
#pragma once

#include "grouped_gemm/sm90/loads.cuh"

namespace jfa::grouped::sm90 {

// WGMMA's descriptor of one slice of a matrix of the first stage, moved on by `bytes` to another stage.
template <bool MnMajor, class SharedMatrix>
__device__ __forceinline__ uint64_t describe(SharedMatrix& matrix, int slice, uint32_t bytes) {
  cute::GmmaDescriptor descriptor;
  if constexpr (MnMajor) {
    descriptor.desc_ = jfa::sm90::detail::descriptor(matrix.columns(), 0);
    bytes += slice * kSliceK * kBoxWidth * sizeof(uint16_t);
  } else {
    descriptor.desc_ = jfa::sm90::detail::descriptor(matrix.rows(), 0);
    bytes += slice * kSliceK * sizeof(uint16_t);
  }
  descriptor.reg32_[0] += bytes >> 4;
  return descriptor;
}

// Issues one WGMMA for each panel, on one slice of the pipeline's `item`.
template <class C, int Rows>
__device__ __forceinline__ void issue_slice(Accumulator<Rows>& accumulator, Shared<C>& shared, uint32_t item,
                                            int slice, bool accumulate = true) {
  using enum cute::SM90::GMMA::Major;
  constexpr bool kRhsMnMajor = C::kPass != Pass::kDgrad, kLhsMnMajor = C::kIsWgrad;
  using Wgmma = typename jfa::sm90::detail::Atoms<typename C::Element, Rows, kRhsMnMajor ? MN : K,
                                                  kLhsMnMajor ? MN : K>::FromShared;
  auto& first = shared.stages[0];
  const uint32_t bytes = shared.pipeline.stage(item) * sizeof(first);
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    jfa::sm90::detail::multiply<Wgmma>(
        accumulator[panel], std::make_index_sequence<Rows / 2>(), accumulate,
        describe<kRhsMnMajor>(first.rhs[0], slice, bytes + panel * sizeof(first.rhs[0])),
        describe<kLhsMnMajor>(first.lhs, slice, bytes));
  }
}

// The tile's steps are the pipeline's items from `item` on. After issuing the last WGMMA, it hands the tensor
// cores to the other consumer.
template <class C, int Rows>
__device__ __forceinline__ void run_mainloop(Accumulator<Rows>& accumulator, Shared<C>& shared, int consumer,
                                             const Tile& tile, uint32_t item) {
  const uint32_t last_item = item + count_steps(tile) - 1;

  // The first step overwrites the accumulator, and skips the slices that hold only padding.
  const int first_slice = C::kIsWgrad ? smaller(count_k_padding(tile) / kSliceK, kSlices - 1) : 0;
  shared.pipeline.wait(item);
  cute::warpgroup_arrive();
  issue_slice(accumulator, shared, item, first_slice, /*accumulate=*/false);
  cute::warpgroup_commit_batch();
#pragma unroll(C::kIsWgrad ? 1 : kSlices)
  for (int slice = first_slice + 1; slice < kSlices; ++slice) {
    cute::warpgroup_arrive();
    issue_slice(accumulator, shared, item, slice);
    cute::warpgroup_commit_batch();
  }

#pragma unroll 1
  while (item != last_item) {
    shared.pipeline.wait(++item);
    cute::warpgroup_arrive();
    issue_slice(accumulator, shared, item, 0);
    cute::warpgroup_commit_batch();
    // One slice keeps the tensor cores busy while the previous stage goes back to be refilled.
    cute::warpgroup_wait<1>();
    shared.pipeline.release_in_cluster(item - 1, kClusterCtas);
#pragma unroll
    for (int slice = 1; slice < kSlices; ++slice) issue_slice(accumulator, shared, item, slice);
    cute::warpgroup_commit_batch();
  }

  if (lane_index() == 0) shared.ping_pong[1 - consumer].arrive();
  wait_wgmma<0>(accumulator);
  shared.pipeline.release_in_cluster(item, kClusterCtas);
}

}  // namespace jfa::grouped::sm90
