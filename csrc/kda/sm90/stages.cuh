// What the roles of a scan share: its arguments, its steps, and the stages in shared memory.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "kda/sm90/copies.cuh"

namespace jfa::kda::sm90 {

struct ScanParams : MappedParams {
  CUtensorMap values_map;   // v, or d_out going back.
  CUtensorMap results_map;  // out, or d_v going back.
  bool saves;               // False for a reverse summary, which is otherwise the reverse scan.
};

template <class Config_, ScanKind Which>
struct ScanTraits {
  static_assert(Which != ScanKind::kReverseSummary, "That is the reverse scan, without `saves`.");
  using Config = Config_;
  using Element = typename Config::Element;
  static constexpr int kDim = Config::kDim;
  static constexpr bool kHasOutput = Which == ScanKind::kForward, kReplay = Which == ScanKind::kReplay;
  static constexpr bool kReverse = Which == ScanKind::kReverse, kSummary = Which == ScanKind::kSummary;
  static constexpr bool kHasQueries = kReverse || kHasOutput;

  // The state is read through the keys. For an output, Q follows them.
  static constexpr int kReadRows = kHasOutput ? 2 * kChunk : kChunk;

  // Values arrive with a chunk's inputs, and are overwritten with its results.
  static constexpr int kValues = kSummary ? kDim : kWgmmaRows;
  using Values = SharedMatrix<Element, kChunk, kValues>;
};

// The chunks of a piece, in the order of a scan.
template <bool Reverse>
struct Steps {
  int batch, head, first, count;

  __device__ Steps(const Piece& piece, bool whole_pairs)
      : batch(piece.batch), head(piece.head), first(piece.begin / kChunk) {
    count = divide_up(piece.end - piece.begin, kChunk);
    if (whole_pairs) count = round_up(count, 2);
  }

  __device__ int index(int step) const { return first + (Reverse ? count - 1 - step : step); }
};

// Of a thread in each role.
struct Registers {
  int consumer, producer, copier;
};

template <class Producer>
struct Stages {
  typename Producer::Inputs inputs[Producer::kInputStages];
  typename Producer::Operands operands[Producer::kOperandStages];
  typename Producer::Values values[Producer::kValueStages];
  Pipeline<Producer::kInputStages> inputs_pipeline;
  Pipeline<Producer::kOperandStages> operands_pipeline;
  Pipeline<Producer::kValueStages> values_pipeline;  // Only released: values arrive with the inputs.
  Piece piece;                                       // Here it takes no registers.

  __device__ auto& inputs_of(int step) { return inputs[inputs_pipeline.stage(step)]; }
  __device__ auto& operands_of(int step) { return operands[operands_pipeline.stage(step)]; }
  __device__ auto& values_of(int step) { return values[values_pipeline.stage(step)]; }
};

}  // namespace jfa::kda::sm90
