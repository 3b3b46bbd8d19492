// The wide kernel's summers: two warpgroups, each of which sums the weighted values for half of the output.
#pragma once

#include "attention/decode/results.cuh"
#include "attention/wide/widen.cuh"

namespace jfa::attention::wide {

template <class Shared>
class Summer {
  using Element = typename Shared::Element;
  // ptxas refuses an instruction of 256 columns in a kernel that starts with 128 registers a thread.
  static constexpr int kParts = 2, kPartColumns = kHalfColumns / kParts;
  using Sums = Fragment<kPartColumns>[kParts];

 public:
  __device__ Summer(const Arguments& args, Shared& shared, int half, int warp)
      : args_(args), shared_(shared), half_(half), first_row_(warp * kWarpRows) {}

  __device__ __forceinline__ void run() {
    auto& pipeline = shared_.weight_pipelines[half_];
    shared_.for_each_piece([&](const Piece& piece) {
      sync_warpgroup(kFirstSummerBarrier + half_);  // Only so that ptxas knows the warp to be converged.
      widen(step_);
      Sums out{};
      const int blocks = warp_uniform(piece.blocks);
#pragma unroll 1
      for (int block = 0; block < blocks; ++block, ++step_) {
        const uint32_t stage = pipeline.stage(step_), item = Shared::value_item(step_, half_);
        if (block < blocks - 1) widen(step_ + 1);
        pipeline.wait(step_);
        cutlass::arch::fence_view_async_shared();  // For the scorer's stores: it has no time to spare.
        rescale(out, shared_.corrections[stage]);
        clear_unseen(shared_.half(item), piece.keys, piece.first_key + block * kBlockKeys);
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          issue_wgmma(out[part], shared_.weights[stage].rows(),
                      shared_.half(item).template columns<kPartColumns>(part), true);
        }
        wait_wgmma<0>(out);
        shared_.half_pipeline.release_in_cluster(item, args_.cluster_ctas);
        if (block < blocks - 1) pipeline.release(step_);
      }

      store(out, piece, shared_.factors[pipeline.stage(step_ - 1)]);
      pipeline.release(step_ - 1);
    });
  }

 private:
  // A block ahead of the sums, so that the scorer need not wait.
  __device__ __forceinline__ void widen(uint32_t step) const {
    if constexpr (Shared::kWidens) {
      static_assert(Shared::kLatent);
      const uint32_t item = Shared::key_item(step, half_);
      shared_.half_pipeline.wait(item);
      widen_rows(shared_.half(item), first_row_);
      if (half_ == 1) widen_rows(shared_.rotary_of(step), first_row_);
      cutlass::arch::fence_view_async_shared();
      shared_.widened_pipeline.commit_by_warp(item);
    }
  }

  __device__ __forceinline__ void rescale(Sums& out, const float* corrections) const {
    const int row = first_row_ + fresh_lane_index() / 4;
    const float factors[2] = {corrections[row], corrections[row + 8]};
    if (__any_sync(kWholeWarp, factors[0] != 1 || factors[1] != 1)) {
#pragma unroll
      for (auto& part : out) part.for_each([&](float& sum, int r, int) { sum *= factors[r]; });
    }
  }

  // Values outside `keys` have weight 0, but may be NaN.
  __device__ __forceinline__ void clear_unseen(typename Shared::Half& values, Range keys,
                                               int first_key) const {
    if (__all_sync(kWholeWarp, keys.contains(Range{first_key, first_key + kBlockKeys}))) return;
#pragma unroll 1
    for (int row = first_row_; row < first_row_ + kWarpRows; ++row) {
      if (__all_sync(kWholeWarp, keys.contains(first_key + row))) continue;
      *reinterpret_cast<uint4*>(values.vector(row, 8 * fresh_lane_index())) = {};
    }
    cutlass::arch::fence_view_async_shared();
    sync_warpgroup(kFirstSummerBarrier + half_);
  }

  __device__ __forceinline__ void store(const Sums& out, const Piece& piece, const float* factors) const {
    const Problem& p = args_.params.problem;
    const int slot = warp_uniform(piece.slot), first_column = half_ * kHalfColumns;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int lane = fresh_lane_index(), row = first_row_ + lane / 4 + 8 * r;
      const bool exists = row < piece.tile.rows;
      const float factor = factors[row];
      auto pair = [&](int j) {  // This thread's, of columns 8j to 8j + 7.
        const auto& part = out[8 * j / kPartColumns];
        const int c = 2 * j % part.kColumns;
        return float2{factor * part(r, c), factor * part(r, c + 1)};
      };
      if (slot == Piece::kWhole) {
        const int64_t index = DecodedRow(p, piece.tile, row).index;
        store_words<kHalfColumns>(
            static_cast<Element*>(args_.params.out) + index * p.value_dim + first_column,
            exists ? p.value_dim - first_column : 0,
            [&](int j) { return pack_pair<Element>(pair(j).x, pair(j).y); });
      } else if (exists) {
        const int64_t index = slot * args_.workspace.rows + row;
        float* to = args_.workspace.partial_out + index * kValueDim + first_column + lane % 4 * 2;
#pragma unroll
        for (int j = 0; j < kHalfColumns / 8; ++j) store_vector(to + 8 * j, pair(j));
      }
      __syncwarp();
    }
  }

  const Arguments& args_;
  Shared& shared_;
  const int half_, first_row_;
  uint32_t step_ = 0;
};

}  // namespace jfa::attention::wide
