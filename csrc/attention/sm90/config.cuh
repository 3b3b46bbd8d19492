// The tile sizes of each kernel. A block has 227 KB of shared memory, and a compute thread up to 240
// registers (160 with three compute warpgroups). A float32 fragment of N columns takes N / 2, and a packed
// one N / 4.
#pragma once

#include "arch/row_writer.cuh"
#include "attention/config.cuh"

namespace jfa::attention::sm90 {

template <class Element, int Dim, Features Kind>
struct CommonConfig : FeatureConfig<Element, Dim, Kind> {
  // At dimension 256 the operands fill shared memory.
  using RowWriter = std::conditional_t<(Dim < 256), StagedRowWriter, ShufflingRowWriter>;
};

template <class Element, int Dim, Features Kind>
struct ForwardConfig : CommonConfig<Element, Dim, Kind> {
  using Common = CommonConfig<Element, Dim, Kind>;
  using Common::by_dim, Common::kDecode, Common::kGeneral;

  // At dimension 64 the softmax takes longer than the products, and a third warpgroup keeps its units busy.
  static constexpr int kConsumers = kDecode ? 1 : Kind == Features::kPlain ? by_dim(3, 2, 2) : 2;
  static constexpr int kBlockKeys = kGeneral ? by_dim(128, 96, 48) : by_dim(128, 128, 80);
  static constexpr int kStages = kDecode ? 4 : by_dim(3, 2, 2);
  static constexpr bool kHasTallForm = Kind == Features::kPlain && Dim == 128;
};

// For long rows. A third warpgroup saves a third of the loads and keeps the tensor cores busier, but a taller
// tile wastes more at the band's edges.
template <class Forward>
struct TallForwardConfig : Forward {
  static constexpr int kConsumers = 3, kBlockKeys = 80;
  static constexpr bool kHasTallForm = false;
};

template <class Element, int Dim, Features Kind>
struct BackwardConfig : CommonConfig<Element, Dim, Kind> {
  using Common = CommonConfig<Element, Dim, Kind>;
  using Common::by_dim, Common::kGeneral;

  // At dimension 256 dK and dV do not both fit in registers, and take a pass each.
  static constexpr bool kMakesDq = true, kMakesDk = true, kMakesDv = Dim < 256;
  static constexpr int kBlockQueries =
      kGeneral ? by_dim(64, 48, 32) : by_dim(Kind == Features::kPlain ? 128 : 96, 64, 48);
  static constexpr int kQueryStages = 2, kDOutStages = kGeneral ? 2 : by_dim(2, 2, 1);
  static constexpr bool kStagesQueryGradient = Dim < 256;
  static constexpr bool kKeepsDq = kStagesQueryGradient && Kind == Features::kPlain;  // It takes 8 registers.
  // See SharedColumnValues.
  static constexpr int kPairsAhead = Kind == Features::kPlain ? by_dim(2, 8, 2)
                                     : kGeneral               ? by_dim(2, 0, 2)
                                                              : 2;

  // The split form makes d_query in a pass of its own. It is faster while a query sees at most so many keys.
  static constexpr bool kHasTwoKernelForm = Kind == Features::kPlain;
  static constexpr int kMaxTwoKernelKeys = by_dim(384, 768, 1280);
};

template <class Backward>
struct DqConfig : Backward {
  static constexpr int kConsumers = Backward::by_dim(3, 2, 2), kStages = Backward::by_dim(8, 6, 3);
};

// The pass that follows it, which has the room that d_query took.
template <class Backward>
struct DkvConfig : Backward {
  static constexpr bool kMakesDq = false;
  static constexpr int kBlockQueries = Backward::by_dim(128, 64, 64);
  static constexpr int kQueryStages = Backward::by_dim(3, 3, 2), kDOutStages = Backward::by_dim(3, 3, 1);
};

// The pass that makes d_value, for a config that leaves it out.
template <class Dk>
struct DvConfig : Dk {
  static constexpr bool kMakesDq = false, kMakesDk = false, kMakesDv = true;
  static constexpr int kBlockQueries = Dk::kGeneral ? 48 : 64, kDOutStages = 2;
  using RowWriter = StagedRowWriter;
};

}  // namespace jfa::attention::sm90
