// Flash attention's forward pass, in its simplest fast form. docs/internals/how-it-works.md leads up to it.
//
// A CTA (thread block) owns a tile of queries of one head. The keys and values that they see stream through
// shared memory a block at a time, and the scores never leave the registers:
//
//   for each block of keys K and values V:
//       scores  = Q K^T, with -inf where hidden
//       if a score is well above the row max m:  update m, and scale `sum` and `out` down to match
//       weights = exp(scores - m)
//       sum    += the weights of each row
//       out    += weights V
//   return out / sum, and m and sum for the backward pass
//
// Each warp has queries of its own, in slices of 16, the height of a tensor core's product. So warps share
// only the loads, and the whole softmax of a row stays among four neighbouring threads.
#pragma once

#include "arch/sm80/mma.cuh"
#include "attention/forward/config.cuh"
#include "attention/forward/epilogue.cuh"
#include "attention/sm80/head_rows.cuh"

namespace jfa::attention::sm80 {

template <class Entry>
class Forward {
  using Config = ForwardConfig<Entry>;
  using Element = typename Config::Element;
  static constexpr int kDim = Config::kKeyDim, kQueries = Config::kTileQueries, kKeys = Config::kBlockKeys;
  static constexpr int kWarps = Entry::kRow.warps, kSlices = kQueries / (kWarps * kWarpRows);
  static constexpr bool kGeneral = Config::kGeneral, kDecode = Config::kDecode;
  using Walk = BlockWalk<kKeys, Config::kMasks>;
  using Softmax = OnlineSoftmax<Config::kMakesLogits>;
  static_assert(Config::kValueDim == kDim && (kGeneral || Config::kFeatures == Features::kPlain));
  static_assert(kQueries == kWarps * kSlices * kWarpRows);

 public:
  static constexpr int kThreads = kWarps * kWarpThreads;
  static constexpr int kCtasPerMultiprocessor = ctas_per_multiprocessor(Entry::kRow);

  struct Arguments {
    ForwardParams params;
    typename Config::Schedule schedule;
    ForwardWorkspace workspace;
  };

  // One buffer each is enough: the values load while the keys are in use, and the next keys while the values
  // are. That leaves room for a second CTA on the SM, whose products run under this one's softmax.
  struct Shared {
    SharedMatrix<Element, kQueries, kDim> queries;
    SharedMatrix<Element, kKeys, kDim> keys, values;
    Tile tile;
    HeadRows<Element> all_queries, all_keys, all_values;  // In global memory.
  };

  // Which queries this CTA owns, and which keys they see. Blocks of keys that are wholly hidden, by a
  // causal mask say, are left out here and cost nothing.
  __device__ static void describe_tile(const Arguments& args, Shared& shared) {
    const Problem& problem = args.params.problem;
    Tile tile;
    find_tile<Config::kFeatures>(tile, problem, args.schedule, args.workspace, blockIdx.x);
    // Rows outside the array are never stored, and so need no mask.
    tile.find_unmasked(kQueries / 64, {0, problem.queries});
    shared.tile = tile;
    shared.all_queries = HeadRows<Element>::of_queries(problem.query, problem.key_dim, problem, tile);
    shared.all_keys = HeadRows<Element>::of_keys(problem.key, problem.key_dim, problem, tile);
    shared.all_values = HeadRows<Element>::of_keys(problem.value, problem.value_dim, problem, tile);
  }

  __device__ Forward(const Arguments& args, Shared& shared)
      : args_(args),
        problem_(args.params.problem),
        shared_(shared),
        tile_(shared.tile),
        first_slice_(warp_index() * kSlices) {}

  __device__ __forceinline__ void run() {
    // The blocks go from the last to the first. None then reaches past the keys' length, where anything may
    // lie; the one that starts below key 0 is filled up with zeros, and masked.
    Walk keys = warp_uniform(Walk::first(tile_, args_.workspace.block_lists));
    start_copying_queries();
    start_copy<kThreads>(shared_.keys, shared_.all_keys, keys.first_column());
    start_softmax();

    int blocks_left = warp_uniform(tile_.blocks);
#pragma unroll 1
    do {
      const Walk next_keys = keys.next(args_.workspace.block_lists);
      finish_copies();  // The keys are here, and every warp has finished with the last values.
      start_copy<kThreads>(shared_.values, shared_.all_values, keys.first_column());

      Fragment<kKeys> scores[kSlices] = {};
      add_product<kDim>(scores, shared_.queries.rows(first_slice_ * kWarpRows), shared_.keys.rows());

      // Before the barrier, or ptxas would hold the product's operands in registers all through the options.
      if constexpr (kGeneral) to_masked_logits(scores, keys);
      finish_copies();  // The values are here, and every warp has finished with the keys.
      if (blocks_left > 1) start_copy<kThreads>(shared_.keys, shared_.all_keys, next_keys.first_column());

      if constexpr (!kGeneral) to_masked_logits(scores, keys);
      rescale_if_needed(scores);
      PackedFragment<Element, kKeys> weights[kSlices];
      to_weights(scores, weights, keys.first_column());
      add_product<kKeys>(out_, weights, shared_.values.columns());
      keys = next_keys;
    } while (--blocks_left > 0);

    store_results();
  }

 private:
  __device__ __forceinline__ void start_copying_queries() {
    const ForwardRows<Config> all = rows(0);
    start_copy<kThreads>(shared_.queries, problem_.key_dim, [&](int row) {
      return RowAddress<const Element>{shared_.all_queries.query_head(all.query_head(row))[all.query(row)],
                                       all.exists(row)};
    });
  }

  __device__ __forceinline__ void start_softmax() {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      softmax_[slice] = Softmax(problem_.scale);
      rows(first_slice_ + slice).start(softmax_[slice]);
    }
  }

  // Only a block on an edge of the visible band needs a mask; under a causal one, that is the diagonal. The
  // general kernel applies its options here too. The others leave the scale to the exponent's multiply-add.
  __device__ __forceinline__ void to_masked_logits(Fragment<kKeys> (&scores)[kSlices], Walk keys) const {
    const Range unmasked = tile_.unmasked[first_slice_ * kWarpRows / 64];
    const Edges edges{kDecode || !unmasked.contains(keys.columns()), keys.is_partial()};
    if (!kGeneral && !edges.any()) return;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const auto block = rows(first_slice_ + slice).block(keys.first_column());
      ScoreTerms<kKeys, false, Config::kFeatures> terms;
      terms.load(block);
      terms.apply(scores[slice], block);
      if (edges.any()) Visibility<kKeys>(block, edges).apply(scores[slice]);
    }
  }

  // The online softmax's correction. What was summed under the old row max shrinks by exp(old - new), and
  // is then what it would have been under the new one all along.
  __device__ __forceinline__ void rescale_if_needed(Fragment<kKeys> (&scores)[kSlices]) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const auto highest = softmax_[slice].highest(scores[slice]);
      if (!softmax_[slice].needs_rescale(highest)) continue;
      const auto correction = softmax_[slice].update_max(highest, scores[slice]);
      out_[slice].for_each([&](float& sum, int r, int) { sum *= correction.values[r]; });
    }
  }

  // Dropout comes after a weight has joined its row's sum. Rounded to 16 bits, the weights are already where
  // the next product wants its left operand, so they need no trip through shared memory.
  __device__ __forceinline__ void to_weights(Fragment<kKeys> (&scores)[kSlices],
                                             PackedFragment<Element, kKeys> (&weights)[kSlices],
                                             int first_key) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const Dropout<kKeys, Config::kDropout> dropout(
          problem_, [&] { return rows(first_slice_ + slice).block(first_key); });
      softmax_[slice].exponentiate(scores[slice]);
      dropout.apply(scores[slice]);
      weights[slice].assign(scores[slice]);
    }
  }

  // The division by the sum happens once, here.
  __device__ __forceinline__ void store_results() const {
    ShufflingRowWriter writer;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      float factors[2];
      rows(first_slice_ + slice).store_statistics(softmax_[slice], factors);
      rows(first_slice_ + slice).store_out(writer, out_[slice], factors);
    }
  }

  // Which queries a slice of the tile stands for, and where their results go.
  __device__ ForwardRows<Config> rows(int slice) const {
    return {args_.params, args_.workspace, tile_, slice, args_.schedule.order.tiles_per_head};
  }

  const Arguments& args_;
  const Problem& problem_;
  Shared& shared_;
  const Tile& tile_;
  const int first_slice_;

  // All that is carried from one block of keys to the next, however many there are.
  Softmax softmax_[kSlices];
  Fragment<kDim> out_[kSlices] = {};
};

}  // namespace jfa::attention::sm80
