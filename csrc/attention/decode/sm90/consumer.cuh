// A consumer of the decoding kernel: one warpgroup, with 64 rows of a tile.
//
// A step issues the scores of this block and the weighted values of the block before, and does the softmax of
// the first while the second is in flight. Two consumers issue in turn (ping-pong). With few rows the softmax
// sets the pace, so a warp leaves it out for each 8 rows that do not exist.
#pragma once

#include "arch/sm90/ping_pong.cuh"
#include "attention/decode/results.cuh"
#include "attention/decode/sm90/config.cuh"
#include "attention/score/soft_cap.cuh"

namespace jfa::attention::sm90 {

template <class Config>
class DecodeConsumer {
  using Element = typename Config::Element;
  using Turns = PingPong<Config::kConsumers>;
  static constexpr int kKeys = Config::kKeys, kDim = Config::kDim;
  // Whether the exponentials start under the consumer's own weighted values. Two consumers with wide heads
  // are faster if those run under the other's products.
  static constexpr bool kWeighsEarly = Config::kConsumers == 1 || kDim == 64;
  static constexpr uint32_t kClearingBarrier = kPingPongBarrier + 2;  // One for each consumer.

 public:
  __device__ DecodeConsumer(const DecodeArguments& args, typename Config::Shared& shared, int warp)
      : args_(args), shared_(shared), first_row_(warp * kWarpRows), consumer_(warp / kWarpgroupWarps) {}

  __device__ __forceinline__ void run() {
    if (takes_turns()) Turns::begin(consumer_);
    shared_.pieces.for_each([&](const Piece& piece, uint32_t number) { attend(piece, number); });
    if (takes_turns()) Turns::end(consumer_);
  }

 private:
  __device__ bool takes_turns() const { return Config::kConsumers > 1 && args_.consumers > 1; }

  __device__ __forceinline__ void attend(const Piece& piece, uint32_t number) {
    const DecodeParams& params = args_.params;
    const int blocks = warp_uniform(piece.blocks);
    const int rows = warp_uniform(piece.tile.rows) - first_row_;
    // Calls f(r) for those of a thread's two rows that exist anywhere in the warp.
    auto for_each_row = [&](auto f) {
      if (rows > 0) f(0);
      if (rows > kWarpRows / 2) f(1);
    };
    const typename Config::QueryPlace place(args_, consumer_, number);
    const Range keys{warp_uniform(piece.keys.begin), warp_uniform(piece.keys.end)};
    const Range unmasked{warp_uniform(piece.unmasked.begin), warp_uniform(piece.unmasked.end)};
    const float scale = params.problem.scale * params.key_scales.at(piece.tile.sequence, piece.tile.kv_head);
    int first_key = warp_uniform(piece.first_key);

    // The softmax folds a positive scale into its exponent. Any other is applied first, as is the cap.
    const float cap = params.problem.soft_cap;
    const bool scales_first = cap == 0 && !__all_sync(kWholeWarp, scale >= FLT_MIN);
    OnlineSoftmax<false> softmax(cap != 0 ? cap : scales_first ? 1 : scale);
#pragma unroll
    for (int r = 0; r < 2; ++r) softmax.reset(r, sink_of(params, piece, first_row_ + fragment_row(r)));
    Fragment<kDim> out{};
    PackedFragment<Element, kKeys> weights{};  // Of the block before.
    shared_.query_pipelines[place.stage].wait(place.item);

#pragma unroll 1
    for (int block = 0; block < blocks; ++block, item_ += 2, first_key += kKeys) {
      Fragment<kKeys> scores;
      // Found anew, or ptxas would hold all the queries' descriptors in registers.
      const auto queries = shared_.queries[warp_uniform(place.stage)].rows();
      if (block > 0) wait_for_values(keys, first_key - kKeys);
      shared_.pipeline.wait(item_);
      if (takes_turns()) Turns::wait(consumer_);
      issue_wgmma(scores, queries, stage(item_).rows());
      // The first step has no values yet. It multiplies whatever is in their stage, and the next overwrites
      // the result; a product under a condition would make ptxas serialise them all.
      issue_wgmma(out, weights, stage(item_ - 1).columns(), block > 1);
      if (takes_turns()) Turns::signal(consumer_);

      wait_wgmma<1>(scores);
      shared_.pipeline.release(item_);
      if (block == blocks - 1) shared_.query_pipelines[place.stage].release(place.item);
      const bool is_on_edge = !unmasked.contains(Range{first_key, first_key + kKeys});
      PerRow highest{-INFINITY, -INFINITY}, correction;
      for_each_row([&](int r) {
        if (scales_first) for_each_in_row(scores, r, [&](float& score, int) { score *= scale; });
        if (cap != 0) {
          const float to_argument = __fdividef(scale, cap);
          for_each_in_row(scores, r, [&](float& score, int) { score = any_tanh(score * to_argument).value; });
        }
        if (is_on_edge) mask(scores, r, piece, first_key);
        highest.values[r] = highest_in_row(scores, r);
      });
      const bool rescales = softmax.needs_rescale(highest);
      if (rescales) correction = softmax.update_max(highest, scores);
      if (kWeighsEarly) for_each_row([&](int r) { softmax.exponentiate_row(scores, r); });

      wait_wgmma<0>(out, weights);
      if (block > 0) shared_.pipeline.release(item_ - 1);
      if (rescales) out.for_each([&](float& sum, int r, int) { sum *= correction.values[r]; });
      for_each_row([&](int r) {
        if (!kWeighsEarly) softmax.exponentiate_row(scores, r);
        for_each_in_row(scores, r, [&](float score, int c) {
          if (c % 2) weights.words[c - 1 + r] = pack_pair<Element>(scores(r, c - 1), score);
        });
      });
    }

    wait_for_values(keys, first_key - kKeys);
    issue_wgmma(out, weights, stage(item_ - 1).columns(), blocks > 1);
    const RowStatistics statistics[2] = {softmax.finish(0), softmax.finish(1)};
    wait_wgmma<0>(out, weights);
    shared_.pipeline.release(item_ - 1);
    if (rows > 0) store_piece<Element, kDim>(params, args_.workspace, piece, first_row_, 0, out, statistics);
  }

  __device__ auto& stage(uint32_t item) { return shared_.blocks[shared_.pipeline.stage(item)]; }

  __device__ __forceinline__ void wait_for_values(Range keys, int first_key) {
    shared_.pipeline.wait(item_ - 1);
    if (!Config::kWidens && !keys.contains(Range{first_key, first_key + kKeys}))
      clear_values(keys, first_key);
  }

  // Rows outside `keys` have no weight, but 0 times NaN is NaN. Both consumers clear them all, and then need
  // not wait for each other.
  __device__ __forceinline__ void clear_values(Range keys, int first_key) {
#pragma unroll 1
    for (int row = threadIdx.x % kWarpgroupThreads / 8; row < kKeys; row += kWarpgroupThreads / 8) {
      if (keys.contains(first_key + row)) continue;
#pragma unroll
      for (auto& box : stage(item_ - 1).boxes) {
        reinterpret_cast<uint4*>(box + row * kBoxWidth)[threadIdx.x % 8] = {};
      }
    }
    cutlass::arch::fence_view_async_shared();
    cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, kClearingBarrier + consumer_);
  }

  template <class F>
  __device__ __forceinline__ static void for_each_in_row(Fragment<kKeys>& scores, int r, F f) {
#pragma unroll
    for (int c = 0; c < kKeys / 4; ++c) f(scores(r, c), c);
  }

  __device__ __forceinline__ static float highest_in_row(Fragment<kKeys>& scores, int r) {
    float chains[4];
    for_each_in_row(scores, r,
                    [&](float score, int c) { chains[c % 4] = c < 4 ? score : fmaxf(chains[c % 4], score); });
    return fmaxf(fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3]));
  }

  __device__ __forceinline__ void mask(Fragment<kKeys>& scores, int r, const Piece& piece,
                                       int first_key) const {
    const int lane = fresh_lane_index(), row = piece.tile.first_row + first_row_ + lane / 4 + 8 * r;
    const Range seen = piece.band.seen_by(row / args_.params.problem.heads_per_kv);
    const unsigned past_begin = first_key + lane % 4 * 2 - seen.begin, count = seen.size();
    for_each_in_row(scores, r, [&](float& score, int c) {
      if (past_begin + c / 2 * 8 + c % 2 >= count) score = -INFINITY;
    });
  }

  const DecodeArguments& args_;
  typename Config::Shared& shared_;
  const int first_row_, consumer_;
  uint32_t item_ = 0;  // The keys of this step, counted over the CTA's life.
};

}  // namespace jfa::attention::sm90
