// What every attention kernel takes from its row of kernels.cmake.
#pragma once

#include "arch/element.cuh"
#include "attention/rows.h"
#include "attention/score/dropout.cuh"

namespace jfa::attention {

template <class Element_, int Dim, Features Which>
struct FeatureConfig {
  using Element = Element_;
  static constexpr int kDim = Dim;
  static constexpr Features kFeatures = Which;
  static constexpr bool kGeneral = Which == Features::kGeneral;
  static constexpr DropoutUse kDropout = kGeneral                      ? DropoutUse::kIfAsked
                                         : Which == Features::kDropout ? DropoutUse::kAlways
                                                                       : DropoutUse::kNever;

  static_assert(Dim == 64 || Dim == 128 || Dim == 256,
                "Rows are whole boxes of 64 columns, and the small kernels divide a warp among them.");
};

// `Entry::kRow` is the row.
template <class Entry>
struct RowConfig : FeatureConfig<ElementOf<Entry::kRow.dtype>, Entry::kRow.key_dim, Entry::kRow.features> {
  static_assert(Entry::kRow.key_dim == Entry::kRow.value_dim, "Keys and values share one layout.");
};

}  // namespace jfa::attention
