// What every attention kernel takes from its row of kernels.cmake.
#pragma once

#include "arch/element.cuh"
#include "attention/rows.h"
#include "attention/schedule/block_lists.h"
#include "attention/score/dropout.cuh"

namespace jfa::attention {

template <class Element_, int KeyDim, int ValueDim, Features Which>
struct FeatureConfig {
  using Element = Element_;
  static constexpr int kKeyDim = KeyDim, kValueDim = ValueDim;
  static constexpr Features kFeatures = Which;
  static constexpr bool kGeneral = Which == Features::kGeneral, kMasks = includes(Which, Features::kMask);
  // Whether scores are finished logits when the softmax gets them: see ScoreTerms.
  static constexpr bool kMakesLogits = includes(Which, Features::kTerms);
  static constexpr DropoutUse kDropout = kGeneral                      ? DropoutUse::kIfAsked
                                         : Which == Features::kDropout ? DropoutUse::kAlways
                                                                       : DropoutUse::kNever;

  static_assert(KeyDim % 32 == 0 && ValueDim % 32 == 0, "A quad stores 32 columns at a time.");
  static_assert(64 <= ValueDim && ValueDim <= KeyDim && KeyDim <= 256);
};

using jfa::warp_uniform;

__device__ inline Range warp_uniform(Range range) {
  return {warp_uniform(range.begin), warp_uniform(range.end)};
}

template <int Columns, bool Masks>
__device__ BlockWalk<Columns, Masks> warp_uniform(BlockWalk<Columns, Masks> walk) {
  return {warp_uniform(walk.entry), Masks ? warp_uniform(walk.next_entry) : 0};
}

// `Entry::kRow` is the row.
template <class Entry>
using RowConfig = FeatureConfig<ElementOf<Entry::kRow.dtype>, Entry::kRow.key_dim, Entry::kRow.value_dim,
                                Entry::kRow.features>;

}  // namespace jfa::attention
