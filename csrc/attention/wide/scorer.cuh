// The wide kernel's scorer: one warpgroup, which multiplies a tile's queries by each block of keys, and
// hands the softmax's weights to the summers.
#pragma once

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "attention/decode/results.cuh"
#include "attention/score/soft_cap.cuh"
#include "attention/wide/shared.cuh"

namespace jfa::attention::wide {

template <class Shared>
class Scorer {
  using Element = typename Shared::Element;
  using Scores = Fragment<kBlockKeys>;
  static constexpr int kHeldOfSecond = kHeldColumns - kHalfColumns;
  static constexpr int kSharedOfSecond = kHalfColumns - kHeldOfSecond;

 public:
  __device__ Scorer(const Arguments& args, Shared& shared, int warp)
      : args_(args), shared_(shared), first_row_(warp * kWarpRows) {}

  __device__ __forceinline__ void run() {
    shared_.for_each_piece([&](const Piece& piece) {
      const DecodeParams& params = args_.params;
      load_queries(piece.tile);
      const float scale = scale_of(piece.tile);
      // Otherwise the scale folds into the softmax's exponents.
      const bool makes_logits = warp_uniform(params.problem.soft_cap != 0 || !(scale > 0));
      softmax_ = decltype(softmax_)(makes_logits ? 1 : scale);
#pragma unroll
      for (int r = 0; r < 2; ++r) softmax_.reset(r, sink_of(params, piece, first_row_ + fragment_row(r)));

      const int blocks = warp_uniform(piece.blocks);
      // Where the products are the limit, the second summer gets a block's weights only once the next scores
      // are issued. Its product then runs during their softmax.
      const bool delays = Shared::kLatent && args_.rows_sharing_keys(piece) > kTileRows;
      const Range unmasked = blocks_within(piece.unmasked, piece.first_key);
#pragma unroll 1
      for (int block = 0; block < blocks; ++block, ++step_) {
        Scores scores;
        issue_scores(scores);
        if (delays && block > 0) hand_over(1, step_ - 1);
        for (auto& pipeline : shared_.weight_pipelines) pipeline.acquire(step_);
        wait_wgmma<0>(scores, first_held_, second_held_);
        for (int half = 0; !Shared::kLatent && half < kHalves; ++half) {
          shared_.half_pipeline.release_in_cluster(Shared::key_item(step_, half), args_.cluster_ctas);
        }

        if (makes_logits) make_logits(scores, scale_of(piece.tile));
        if (!unmasked.contains(block)) mask(scores, piece, piece.first_key + block * kBlockKeys);
        const bool is_last = block == blocks - 1;
        store_weights(scores, piece.tile, is_last);
        for (int half = 0; !Shared::kLatent && half < kHalves; ++half) {
          shared_.wait_for_half(Shared::value_item(step_, half));
        }
        hand_over(0, step_);
        if (!delays || is_last) hand_over(1, step_);
      }
      store_statistics(piece);
    });
  }

 private:
  __device__ float scale_of(const DecodeTile& tile) const {
    return args_.params.problem.scale * args_.params.key_scales.at(tile.sequence, tile.kv_head);
  }

  __device__ static Range blocks_within(Range keys, int first_key) {
    return {divide_up(larger(keys.begin - first_key, 0), kBlockKeys),
            larger(keys.end - first_key, 0) / kBlockKeys};
  }

  // Null for a row that the tile lacks. It counts as zeros, as do columns past key_dim.
  __device__ const Element* query_row(const DecodeTile& tile, int row) const {
    const Problem& p = args_.params.problem;
    if (row >= tile.rows) return nullptr;
    return static_cast<const Element*>(p.query) + DecodedRow(p, tile, row).index * p.key_dim;
  }

  __device__ __forceinline__ void load_queries(const DecodeTile& tile) {
    const int dim = args_.params.problem.key_dim;
    sync_warpgroup(kScorerBarrier);  // All have finished with the queries before.
    const int lane = fresh_lane_index(), row = first_row_ + lane / 2;
    const Element* from = query_row(tile, row);
#pragma unroll 1
    for (int column = kHeldColumns + lane % 2 * 8; column < Shared::kRow.key_dim; column += 16) {
      const bool exists = from && column < dim;
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(
          *static_cast<const uint4*>(exists ? from + column : args_.params.problem.query),
          *reinterpret_cast<uint4*>(shared_.queries.vector(row, column - kHeldColumns)), exists);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      from = query_row(tile, first_row_ + lane / 4 + 8 * r);
      const int vectors = from ? dim / 8 : 0;
      const uint32_t* words = reinterpret_cast<const uint32_t*>(from) + lane % 4;
#pragma unroll
      for (int j = 0; j < kHeldColumns / 8; ++j) {
        constexpr int kFirst = kHalfColumns / 8;
        uint32_t& word = j < kFirst ? first_held_.words[2 * j + r] : second_held_.words[2 * (j - kFirst) + r];
        word = j < vectors ? words[4 * j] : 0;
      }
    }
    cute::cp_async_fence();
    cute::cp_async_wait<0>();
    cutlass::arch::fence_view_async_shared();
    sync_warpgroup(kScorerBarrier);
  }

  __device__ __forceinline__ void issue_scores(Scores& scores) {
    const uint32_t first = Shared::key_item(step_, 0), second = first + 1;
    shared_.wait_for_half(first);
    issue_wgmma(scores, first_held_, shared_.half(first).rows());
    shared_.wait_for_half(second);
    issue_wgmma(scores, second_held_, slice<kHeldOfSecond>(shared_.half(second), 0).rows(), true);
    issue_wgmma(scores, slice<kSharedOfSecond>(shared_.queries, 0).rows(),
                slice<kSharedOfSecond>(shared_.half(second), kHeldOfSecond).rows(), true);
    if constexpr (Shared::kLatent) {
      issue_wgmma(scores, slice<kBoxWidth>(shared_.queries, kSharedOfSecond).rows(),
                  shared_.rotary_of(step_).rows(), true);
    }
  }

  __device__ __forceinline__ void make_logits(Scores& scores, float scale) const {
    const float cap = args_.params.problem.soft_cap;
    if (cap == 0) {
      scores.for_each([&](float& score, int, int) { score *= scale; });
    } else {
      const float to_argument = __fdividef(scale, cap);
      scores.for_each([&](float& score, int, int) { score = cap * any_tanh(score * to_argument).value; });
    }
  }

  __device__ __forceinline__ void mask(Scores& scores, const Piece& piece, int first_key) const {
    const int lane = fresh_lane_index();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = piece.tile.first_row + first_row_ + lane / 4 + 8 * r;
      const Range seen = piece.band.seen_by(row / args_.params.problem.heads_per_kv);
      const unsigned first = first_key + lane % 4 * 2 - seen.begin, count = seen.size();
#pragma unroll
      for (int c = 0; c < Scores::kColumns; ++c) {
        if (first + c / 2 * 8 + c % 2 >= count) scores(r, c) = -INFINITY;
      }
    }
  }

  __device__ __forceinline__ void store_weights(Scores& scores, const DecodeTile& tile, bool is_last) {
    const PerRow highest = softmax_.highest(scores);
    PerRow correction{1, 1};
    if (softmax_.needs_rescale(highest)) correction = softmax_.update_max(highest, scores);
    softmax_.exponentiate(scores);

    const int stage = Pipeline<Shared::kWeightStages>::stage(step_), lane = fresh_lane_index();
#pragma unroll
    for (int i = 0; i < kBlockKeys / 16; ++i) {
      auto word = [&](int r, int c) { return pack_pair<Element>(scores(r, c), scores(r, c + 1)); };
      Element* to = shared_.weights[stage].vector(first_row_ + lane % 16, 16 * i + lane / 16 * 8);
      cute::SM90_U32x4_STSM_N::copy(word(0, 4 * i), word(1, 4 * i), word(0, 4 * i + 2), word(1, 4 * i + 2),
                                    *reinterpret_cast<cute::uint128_t*>(to));
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row_ + lane / 4 + 8 * r;
      if (lane % 4 == 0) shared_.corrections[stage][row] = correction.values[r];
      if (is_last) {
        const float sum = softmax_.finish(r).sum;
        const float value_scale = args_.params.value_scales.at(tile.sequence, tile.kv_head);
        if (lane % 4 == 0) shared_.factors[stage][row] = sum == 0 ? 0 : __fdividef(value_scale, sum);
      }
    }
  }

  __device__ __forceinline__ void store_statistics(const Piece& piece) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int lane = fresh_lane_index(), row = first_row_ + lane / 4 + 8 * r;
      const RowStatistics statistics = softmax_.finish(r);
      if (lane % 4 == 0 && row < piece.tile.rows) {
        if (piece.slot == Piece::kWhole) {
          const DecodedRow at(args_.params.problem, piece.tile, row);
          at.store_statistics(args_.params, piece.tile.sequence, statistics);
        } else {
          args_.workspace.partial_max[piece.slot * args_.workspace.rows + row] = statistics.max;
          args_.workspace.partial_sum[piece.slot * args_.workspace.rows + row] = statistics.sum;
        }
      }
      __syncwarp();
    }
  }

  __device__ void hand_over(int half, uint32_t step) { shared_.weight_pipelines[half].commit_by_warp(step); }

  const Arguments& args_;
  Shared& shared_;
  const int first_row_;  // Of the warp.
  uint32_t step_ = 0;

  PackedFragment<Element, kHalfColumns> first_held_;
  PackedFragment<Element, kHeldOfSecond> second_held_;
  OnlineSoftmax</*Logits=*/false> softmax_;
};

}  // namespace jfa::attention::wide
