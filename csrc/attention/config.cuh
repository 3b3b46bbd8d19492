// Which options a kernel is compiled with. Both families' configs start from this.
#pragma once

#include "attention/score/dropout.cuh"

namespace jfa::attention {

enum class Features {
  kPlain,    // Lengths, windows, offsets, segments and sinks.
  kDropout,  // Those and dropout.
  kGeneral,  // Every option. Its temporaries take registers, so its blocks are smaller.
  kDecode,   // Every option, for at most 64 rows per key head. Bound by memory.
};

template <class Element_, int Dim, Features Kind>
struct FeatureConfig {
  using Element = Element_;
  static constexpr int kDim = Dim;
  static constexpr bool kDecode = Kind == Features::kDecode, kGeneral = Kind == Features::kGeneral || kDecode;
  static constexpr DropoutUse kDropout = kGeneral                     ? DropoutUse::kIfAsked
                                         : Kind == Features::kDropout ? DropoutUse::kAlways
                                                                      : DropoutUse::kNever;

  static constexpr int by_dim(int at_64, int at_128, int at_256) {
    return Dim == 64 ? at_64 : Dim == 128 ? at_128 : at_256;
  }
};

}  // namespace jfa::attention
