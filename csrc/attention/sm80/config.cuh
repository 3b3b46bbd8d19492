// The tile sizes of each kernel. A block has 99 KB of shared memory, and a thread 255 registers, of which a
// float32 fragment of N columns takes N / 2 and a packed one N / 4. A slice is 16 rows.
#pragma once

#include "attention/config.cuh"

namespace jfa::attention::sm80 {

template <class Element, int Dim, Features Kind>
struct ForwardConfig : FeatureConfig<Element, Dim, Kind> {
  using Common = FeatureConfig<Element, Dim, Kind>;
  using Common::by_dim, Common::kGeneral;

  static constexpr int kWarps = 4;
  static constexpr int kSlices = kGeneral ? 1 : by_dim(2, 2, 1);  // Of queries, for each warp.
  static constexpr int kBlockKeys = kGeneral ? 32 : by_dim(128, 64, 32);
};

template <class Element, int Dim, Features Kind>
struct BackwardConfig : FeatureConfig<Element, Dim, Kind> {
  using Common = FeatureConfig<Element, Dim, Kind>;
  using Common::by_dim, Common::kGeneral;

  // At dimension 256 dK and dV do not both fit in registers, and take a pass each. dQ comes with dK.
  static constexpr bool kMakesDk = true, kMakesDv = Dim < 256;
  static constexpr int kSlices = kGeneral ? 1 : by_dim(2, 1, 1);  // Of keys, for each warp.
  static constexpr int kWarps = kGeneral ? by_dim(8, 4, 4) : by_dim(4, 8, 4);
  static constexpr int kBlockQueries = by_dim(64, 64, kGeneral ? 16 : 32);
  // A warp needs only its own values. The plain kernels have no shared memory left for them, and the general
  // ones no registers.
  static constexpr bool kValuesInRegisters = !kGeneral;
  // dK, dV and V fill most of the registers, so a block's scores are made in strips of so many queries.
  static constexpr int kStripQueries = kGeneral ? 16 : by_dim(16, 32, 16);
};

// The pass that makes d_value, for a config that leaves it out.
template <class Dk>
struct DvConfig : Dk {
  static constexpr bool kMakesDk = false, kMakesDv = true;
  static constexpr int kStripQueries = Dk::kBlockQueries;
};

}  // namespace jfa::attention::sm80
