// A consumer warp sums its 16 columns of a tile over K. The product is transposed: the weights are WGMMA's
// left operand, widened in registers, and the rows lie on its N axis.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "arch/float8.cuh"
#include "weight_only/sm90/config.cuh"

namespace jfa::weight_only::sm90 {

// A thread has two adjacent columns of the weights, from this one of the warp's on, as its fragment's two
// rows.
__device__ inline int first_own_column() { return lane_index() / 4 * 2; }

// In transposed weights, half of the threads take them in the other order, to reach the other banks.
__device__ inline bool swaps_columns(bool transposes) {
  return transposes && lane_index() >= kWarpThreads / 2;
}

// Half a step's weights, from a panel of [K, 64] bytes with the 64-byte swizzle. ldmatrix moves pairs of
// columns, so a word has two depths of both of the thread's columns.
template <class Element>
__device__ __forceinline__ void load_weights(PackedFragment<Element, kBoxWidth>& to, const uint8_t* panel,
                                             int warp, int half) {
  const uint8_t* first =
      panel + (half * kBoxWidth + lane_index()) * kPanelColumns + (warp ^ lane_index() / 2 % 4) * 16;
#pragma unroll
  for (int depth = 0; depth < kBoxWidth; depth += kWarpThreads) {
    uint32_t words[4];
    cute::SM75_U16x8_LDSM_T::copy(*reinterpret_cast<const cute::uint128_t*>(first + depth * kPanelColumns),
                                  words[0], words[1], words[2], words[3]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      to.words[depth / 4 + 2 * i] = e4m3::widen_pair<Element, 0, 2>(words[i]);
      to.words[depth / 4 + 2 * i + 1] = e4m3::widen_pair<Element, 1, 3>(words[i]);
    }
  }
}

// Likewise from a panel of [64, K] bytes with the 128-byte swizzle. A thread's depths come two at a time.
template <class Element>
__device__ __forceinline__ void load_transposed_weights(PackedFragment<Element, kBoxWidth>& to,
                                                        const uint8_t* panel, int warp, int half) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const unsigned column = warp * kWarpRows + first_own_column() + (r ^ swaps_columns(true));
    const unsigned first = column * kStageK + column % 8 * 16 + lane_index() % 4 * 2;
#pragma unroll
    for (int j = 0; j < kBoxWidth / 8; ++j) {
      const uint8_t* pair = panel + (first ^ (half * kBoxWidth + j / 2 * 16)) + j % 2 * 8;
      to.words[2 * j + r] = e4m3::widen_pair<Element, 0, 1>(*reinterpret_cast<const uint16_t*>(pair));
    }
  }
}

// The scales of a warp's columns, which lie in one block. Each lane fetches that of one of 32 steps.
class Scales {
 public:
  __device__ Scales(const Params& p, const Tile& tile, int column) : steps_(count_steps(tile)) {
    const int across = divide_up(preactivation_width(p.product), kScaleBlock);
    const int block = smaller(column / kScaleBlock, across - 1);
    first_ =
        p.scale + int64_t{tile.group} * steps_ * across + (p.transposes ? int64_t{block} * steps_ : block);
    stride_ = p.transposes ? 1 : across;
  }

  __device__ void fetch(int step) {
    if (step % kWarpThreads == 0)
      own_ = __ldg(first_ + int64_t{smaller(step + lane_index(), steps_ - 1)} * stride_);
  }

  __device__ float of(int step) const { return __shfl_sync(kWholeWarp, own_, step % kWarpThreads); }

 private:
  const float* first_;
  int steps_, stride_;
  float own_ = 0;
};

// A step has one scale, so its product starts from zero, and joins the sums once it is scaled. While one
// warpgroup widens and scales, the other multiplies.
template <class C, int Height>
__device__ __forceinline__ void run_mainloop(Fragment<C::kRows>& sums, const Params& p, const Tile& tile,
                                             typename C::Shared& shared, uint32_t item) {
  const int panel = warp_index() / kWarpgroupWarps, warp = warp_index() % kWarpgroupWarps;
  Scales scales(p, tile, own_panels(p, tile).column(panel) + warp * kWarpRows);
#pragma unroll 1
  for (int step = 0; step < count_steps(tile); ++step, ++item) {
    scales.fetch(step);
    shared.pipeline.wait(item);
    typename C::Stage& stage = shared.stages[shared.pipeline.stage(item)];
    PackedFragment<typename C::Element, kBoxWidth> weights[kHalves];
    Fragment<Height> product;
    auto multiply = [&](auto load) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        load(weights[half], stage.rhs[panel], warp, half);
        issue_wgmma(product, weights[half], stage.lhs[half].template rows<Height>(), half > 0);
      }
      wait_wgmma<0>(product, weights[0], weights[1]);
    };
    p.transposes ? multiply(load_transposed_weights<typename C::Element>)
                 : multiply(load_weights<typename C::Element>);
    shared.pipeline.release_in_cluster(item, kClusterCtas);
    const float scale = scales.of(step);
    product.for_each([&](float value, int r, int c) { sums(r, c) = fmaf(scale, value, sums(r, c)); });
  }
}

}  // namespace jfa::weight_only::sm90
