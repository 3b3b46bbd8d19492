// The sm80 family's fused backward kernel. A CTA owns a tile of keys, and blocks of queries stream past it:
//
//   P^T  = exp(K Q^T - lse)            dV  += P^T dO
//   dS^T = P^T * (V dO^T - delta)      dK  += dS^T Q         dQ^T += K^T dS^T
//
// Each warp has keys of its own. Computed transposed, P and dS are already laid out as the left operands of
// dV and dK. Only dQ, which sums over all the warps' keys, needs dS to pass through shared memory.
#pragma once

#include <variant>

#include "arch/sm80/mma.cuh"
#include "attention/backward/dkv_epilogue.cuh"
#include "attention/backward/dq_accumulator.cuh"
#include "attention/backward/dq_semaphore.cuh"
#include "attention/backward/scores.cuh"
#include "attention/config.cuh"
#include "attention/sm80/head_rows.cuh"

namespace jfa::attention::sm80 {

// At dimension 256 dK and dV do not both fit in registers, and take a kernel each. dQ comes with dK.
enum class Gradients { kAll, kDqAndDk, kDv };

template <class Entry, Gradients Makes>
class Backward {
  using Config = RowConfig<Entry>;
  using Element = typename Config::Element;
  using Accumulator = DqAccumulator<Config::kKeyDim, PieceOrder::kByValue>;
  static constexpr bool kMakesDk = Makes != Gradients::kDv, kMakesDv = Makes != Gradients::kDqAndDk;
  static constexpr bool kGeneral = Config::kGeneral;
  static constexpr int kDim = Config::kKeyDim, kKeys = Entry::kRow.tile_keys,
                       kQueries = Entry::kRow.block_queries;
  static constexpr int kWarps = Entry::kRow.warps,
                       kSlices = kKeys / (kWarps * kWarpRows);  // Of a warp's keys.
  static constexpr int kStrip = kMakesDk ? Entry::kRow.strip_queries : kQueries;
  // A warp needs only its own values. The plain kernels have no shared memory left for them, and the general
  // ones no registers.
  static constexpr bool kValuesInRegisters = !kGeneral;
  using Position = QueryPosition<kQueries, Config::kMasks>;

  static_assert(Config::kValueDim == kDim && (kGeneral || Config::kFeatures == Features::kPlain));
  static_assert(Entry::kRow.kind == BackwardRow::Kind::kFused);
  static_assert(kKeys == kWarps * kSlices * kWarpRows && kKeys % 64 == 0 && kKeys <= 64 * kMaxConsumers);
  static_assert(kQueries <= 64 && kQueries % kStrip == 0, "A row of `d_scores` holds a block.");

 public:
  static constexpr int kThreads = kWarps * kWarpThreads;
  static constexpr int kCtasPerMultiprocessor = ctas_per_multiprocessor(Entry::kRow);

  struct Arguments {
    BackwardParams params;
    BackwardSchedule schedule;
    BackwardWorkspace workspace;
  };

  struct Shared {
    SharedMatrix<Element, kKeys, kDim> keys;
    std::conditional_t<kValuesInRegisters, std::monostate, SharedMatrix<Element, kKeys, kDim>> values;
    SharedMatrix<Element, kQueries, kDim> queries[2], d_out;
    SharedMatrix<Element, kKeys, 64> d_scores;
    QueryStatistics<kQueries> statistics[2];
    Tile tile;
    HeadRows<Element> all_queries, all_d_out;  // In global memory.
  };

  __device__ static void describe_tile(const Arguments& args, Shared& shared) {
    const Problem& problem = args.params.problem;
    // Tiles that wait for each other must start in order, which the hardware does not promise for CTAs.
    const bool ordered = kMakesDk && args.params.reproducible;
    const int index = ordered ? atomicAdd(args.workspace.claimed_dk_tiles, 1) : blockIdx.x;
    Tile tile;
    find_tile<Config::kFeatures>(tile, problem, args.schedule, args.workspace, index);
    tile.find_unmasked(kKeys / 64, Range::everything());
    if constexpr (kGeneral) tile.d_bias_start = tile.start_in(args.params.d_bias, problem);
    shared.tile = tile;
    shared.all_queries = HeadRows<Element>::of_queries(problem.query, problem.key_dim, problem, tile);
    shared.all_d_out = HeadRows<Element>::of_queries(args.params.d_out, problem.value_dim, problem, tile);
  }

  __device__ Backward(const Arguments& args, Shared& shared)
      : args_(args),
        problem_(args.params.problem),
        shared_(shared),
        tile_(shared.tile),
        warp_(warp_index()) {}

  __device__ __forceinline__ void run() {
    const BlockLists& lists = args_.workspace.block_lists;
    const Range query_heads = warp_uniform(tile_.query_heads);
    Position at{warp_uniform(Position::first(tile_, lists).block), query_heads.begin};
    start_copying_rows(shared_.keys, problem_.key, problem_.key_dim);
    start_copying_queries(at, 0);
    start_copying_d_out(at);
    if constexpr (!kValuesInRegisters) {
      start_copying_rows(shared_.values, problem_.value, problem_.value_dim);
    } else if constexpr (kMakesDk) {
      load_values();
    }

    int steps_left = warp_uniform(tile_.steps()), stage = 0;
#pragma unroll 1
    do {
      const auto next = at.next(query_heads, lists);
      finish_copies();  // Every warp has also finished with the last dS.
      if (steps_left > 1) start_copying_queries(next, stage ^ 1);
#pragma unroll 1
      for (int strip = 0; strip < kQueries; strip += kStrip) take_strip(at, stage, strip);

      __syncthreads();  // dS is whole, and every warp has finished with dO.
      if (steps_left > 1) start_copying_d_out(next);
      if constexpr (kMakesDk) add_dq(at);
      at = next;
      stage ^= 1;
    } while (--steps_left > 0);

    if constexpr (kMakesDk) {
      store<KeyGradient::kKey>(d_key_, scale_of<Config::kFeatures>(problem_, tile_));
      if (args_.params.reproducible) semaphore().finish();
    }
    if constexpr (kMakesDv) store<KeyGradient::kValue>(d_value_, dropout_gain<Config::kDropout>(problem_));
  }

 private:
  // The block's queries from `strip` on.
  __device__ __forceinline__ void take_strip(Position at, int stage, int strip) {
    const auto& queries = shared_.queries[stage];
    const auto& statistics = shared_.statistics[stage];
    const int first_query = at.first_query() + strip;
    const bool on_edge = !tile_.unmasked[first_key(0) / 64].contains({first_query, first_query + kStrip});
    auto block = [&](int slice) {
      const int key = tile_.first_row + first_key(slice) + fragment_row(0);
      return Block<kStrip, true>{
          problem_, tile_, {key, key + 8}, {at.query_head, at.query_head}, first_query};
    };

    // Hidden scores start at -inf, and offsets go before the second product. That leaves no branch after it,
    // so the compiler can run the arithmetic under it. The general kernel's options come first, and branch
    // anyway.
    const QueryOffsets<kStrip> offsets(statistics.offset + strip);
    Fragment<kStrip> weights[kSlices] = {}, d_scores[kSlices] = {};
    if (!kGeneral && on_edge) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        Visibility<kStrip>(block(slice), {true}).apply(weights[slice]);
    }
    add_product<kDim>(weights, shared_.keys.rows(first_key(0)), queries.rows(strip));
    const bool has_offsets = offsets.any();
    if (!kGeneral && has_offsets) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) offsets.subtract_from(weights[slice], problem_.scale);
    }
    if constexpr (kMakesDk && kValuesInRegisters) {
      add_product<kDim>(d_scores, values_, shared_.d_out.rows(strip));
    } else if constexpr (kMakesDk) {
      add_product<kDim>(d_scores, shared_.values.rows(first_key(0)), shared_.d_out.rows(strip));
    }

    PackedFragment<Element, kStrip> packed_weights[kSlices], packed_d_scores[kSlices];
    const SharedColumnValues<float, kStrip / 8> lse(statistics.lse + strip), delta(statistics.delta + strip);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const Dropout<kStrip, Config::kDropout> dropout(problem_, [&] { return block(slice); });
      BackwardScores<kStrip, Config::kFeatures> scores(block(slice),
                                                       {kGeneral && on_edge, at.block.is_partial()});
      if constexpr (kGeneral) {
        scores.apply_options(weights[slice]);
        if (has_offsets) offsets.subtract_from(weights[slice], scores.scale());
      }
      scores.to_weights(weights[slice], lse);
      if constexpr (kMakesDk) {
        RelativeBiasGradient d_relative_bias;
        scores.to_d_scores(d_scores[slice], weights[slice], delta, dropout, args_.params, d_relative_bias,
                           true);
        packed_d_scores[slice].assign(d_scores[slice]);
      } else {
        dropout.apply(weights[slice]);
      }
      if constexpr (kMakesDv) packed_weights[slice].assign(weights[slice]);
    }

    if constexpr (kMakesDv) add_product<kStrip>(d_value_, packed_weights, shared_.d_out.columns(0, strip));
    if constexpr (kMakesDk) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        store_fragment(shared_.d_scores, first_key(slice), strip, packed_d_scores[slice]);
      add_product<kStrip>(d_key_, packed_d_scores, queries.columns(0, strip));
    }
  }

  // The warps divide dQ^T, [dimension, query], into patches, and add them to the accumulator.
  __device__ __forceinline__ void add_dq(Position at) {
    constexpr int kPatchSlices = kDim == 256 || kDim * kQueries < kWarps * 32 * 32 ? 1 : 2;
    constexpr int kPatchRows = kPatchSlices * kWarpRows, kPatchQueries = smaller(kQueries, 32);
    constexpr int kPatchesAcross = kQueries / kPatchQueries;
    constexpr int kPatchesPerWarp = kDim / kPatchRows * kPatchesAcross / kWarps;
    if (args_.params.reproducible && at.query_head == tile_.query_heads.begin) {
      semaphore().wait_to_add_from(at.first_query());
      semaphore().announce_added_from(at.first_query() + kQueries);
    }

#pragma unroll 1
    for (int i = 0; i < kPatchesPerWarp; ++i) {
      const unsigned patch = i * kWarps + warp_;
      const int row = patch / kPatchesAcross * kPatchRows, query = patch % kPatchesAcross * kPatchQueries;
      Fragment<kPatchQueries> d_query[kPatchSlices] = {};
      add_product<kKeys>(d_query, shared_.keys.columns(row), shared_.d_scores.columns(query));
#pragma unroll
      for (int slice = 0; slice < kPatchSlices; ++slice) {
        const int slot = tile_.slot_shift + at.first_query() + query;
        Accumulator::add(Accumulator(problem_, args_.workspace)
                             .address(at.head(problem_, tile_), row / kWarpRows + slice, slot),
                         d_query[slice]);
      }
    }
  }

  // Keys and values past their length may hold anything, NaN too. Zeros stand in for them.
  __device__ __forceinline__ void start_copying_rows(SharedMatrix<Element, kKeys, kDim>& to,
                                                     const void* array, int width) {
    start_copy<kThreads>(to, HeadRows<Element>::of_keys(array, width, problem_, tile_), tile_.first_row,
                         tile_.band.rows.end);
  }

  __device__ __forceinline__ void load_values() {
    const auto values = HeadRows<Element>::of_keys(problem_.value, problem_.value_dim, problem_, tile_);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int key = tile_.first_row + first_key(slice) + fragment_row(r);
        const int width = tile_.band.rows.contains(key) ? problem_.value_dim : 0;
        const auto* pairs = reinterpret_cast<const uint32_t*>(values[key] + fragment_column(0));
#pragma unroll
        for (int j = 0; j < kDim / 8; ++j)
          values_[slice].words[2 * j + r] = 8 * j < width ? __ldg(pairs + 4 * j) : 0;
      }
    }
  }

  __device__ __forceinline__ void start_copying_queries(Position at, int stage) {
    start_copy<kThreads>(shared_.queries[stage], shared_.all_queries.query_head(at.query_head),
                         at.first_query());
    constexpr int kVectors = kQueries / 4;  // Of each statistic.
    if (threadIdx.x >= 3 * kVectors) return;
    const BackwardWorkspace& workspace = args_.workspace;
    const float* statistic = threadIdx.x < kVectors       ? workspace.offset
                             : threadIdx.x < 2 * kVectors ? workspace.lse
                                                          : workspace.delta;
    start_copy(reinterpret_cast<cute::uint128_t*>(&shared_.statistics[stage])[threadIdx.x],
               statistic + at.first_slot(problem_, tile_) + threadIdx.x % kVectors * 4);
  }

  __device__ __forceinline__ void start_copying_d_out(Position at) {
    start_copy<kThreads>(shared_.d_out, shared_.all_d_out.query_head(at.query_head), at.first_query());
  }

  template <KeyGradient Which>
  __device__ __forceinline__ void store(const Fragment<kDim> (&gradient)[kSlices], float factor) const {
    ShufflingRowWriter writer;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      store_key_gradient<Config, Which>(args_.params, args_.workspace, args_.schedule.head_splits, tile_,
                                        warp_ * kSlices + slice, writer, gradient[slice], factor);
    }
  }

  // Of one of this warp's slices, within the tile.
  __device__ unsigned first_key(int slice) const { return (warp_ * kSlices + slice) * kWarpRows; }

  __device__ DqSemaphore<kWarps> semaphore() const {
    return {problem_, args_.schedule, args_.workspace, tile_, warp_};
  }

  const Arguments& args_;
  const Problem& problem_;
  Shared& shared_;
  const Tile& tile_;
  const int warp_;
  PackedFragment<Element, kDim> values_[kSlices];
  Fragment<kDim> d_key_[kSlices] = {}, d_value_[kSlices] = {};
};

}  // namespace jfa::attention::sm80
