// The forward kernel. One thread loads with TMA; each compute warpgroup owns 64 queries of a tile.
//
// A step starts two products, the scores of this block of keys and the weighted values of the block before,
// and begins the softmax of the first while the second is in flight. Steps run on across tiles, so the tensor
// cores also work through a tile's start and its end.
#pragma once

#include "attention/forward_output.cuh"
#include "attention/sm90/pass.cuh"

namespace jfa::attention::sm90 {

template <class Config>
class Forward {
  using Element = typename Config::Element;
  static constexpr int kDim = Config::kDim, kKeys = Config::kBlockKeys;
  static constexpr bool kGeneral = Config::kGeneral, kDecode = Config::kDecode;
  static constexpr bool kStagesWords = Config::kDropout == DropoutUse::kAlways;

 public:
  static constexpr int kGroups = Config::kGroups, kWarps = kGroups * kGroupWarps;
  static constexpr int kSupportRegisters = kGroups == 3 || kStagesWords ? 32 : 24;

  struct Arguments {
    ForwardParams params;
    std::conditional_t<kDecode, DecodeSchedule, ForwardSchedule> schedule;
    ForwardScratch scratch;
    CUtensorMap query, key, value;
  };

  struct Shared {
    SharedTile<Element, kGroupRows, kDim> queries[kGroups];
    SharedTile<Element, kKeys, kDim> keys[Config::kStages], values[Config::kStages];
    typename Config::RowWriter writers[kWarps];
    OnlyIf<kStagesWords, StagedWords<kKeys>[Config::kStages]> dropout_words;  // These travel with the keys.
    Ring<1> query_rings[kGroups];
    Ring<Config::kStages> key_ring, value_ring;
    TileQueue tiles;

    __device__ void init() {
      for (auto& ring : query_rings) ring.init(kGroupWarps);
      key_ring.init(kWarps, 1 + kStagesWords);
      value_ring.init(kWarps);
      tiles.init(kWarps + 1 + kStagesWords);
    }
  };

  __device__ static void schedule(const Arguments& args, Shared& shared) {
    const Problem& problem = args.params.problem;
    shared.tiles.template fill<true>(
        args.schedule.order.count(), args.scratch.claimed_tiles,
        [&](int index, Tile& tile) {
          tile = args.schedule.tile(problem, args.scratch.reaches, index);
          // Rows outside the array are never stored, and so need no mask.
          tile.find_unmasked(kGroups, {0, problem.queries});
          if constexpr (kGeneral) {
            tile.bias_start = tile.start_in(problem.bias, problem);
            tile.mask_start = tile.start_in(problem.mask, problem);
          }
        },
        [&](const Tile& tile) {
          for (int group = 0; group < kGroups; ++group) {
            prefetch_rows<kDim>(args.query, queries_of(problem, tile, group));
          }
        });
  }

  __device__ static void load(const Arguments& args, Shared& shared) {
    const Problem& problem = args.params.problem;
    const int query_rows = kDecode ? kGroupRows / problem.group * problem.group : kGroupRows;
    uint32_t step = 0;
    RowsAt previous;  // Values are needed one step after their keys, so they are loaded one step later.

    for (uint32_t number = 0; shared.tiles.wait(number); shared.tiles.release_alone(number++)) {
      const Tile& tile = shared.tiles[number];
      const int blocks = tile.blocks;
      RowsAt keys{tile.batch, tile.kv_head, tile.columns_end};
#pragma unroll 1
      for (int block = 0; block < blocks; ++block, ++step, previous = keys) {
        shared.tiles.request_next_in_time(blocks - block, blocks);
        keys.first_row -= kKeys;
        load_rows(shared.key_ring, shared.keys, step, args.key, keys);
        if (step > 0) load_rows(shared.value_ring, shared.values, step - 1, args.value, previous);
        // Last, because their slots come free last.
        for (int group = 0; block == 0 && group < kGroups; ++group) {
          const RowsAt queries = queries_of(problem, tile, group);
          copy_rows(shared.queries[group], args.query, queries,
                    shared.query_rings[group].acquire_for_copy(number, query_rows * kDim * sizeof(Element)));
        }
      }
    }
    load_rows(shared.value_ring, shared.values, step - 1, args.value, previous);
  }

  // One of the loader's two spare warps copies the keys' dropout words, which are not aligned as TMA needs.
  __device__ static void assist(const Arguments& args, Shared& shared, int spare) {
    if constexpr (kStagesWords) {
      uint32_t step = 0;
      for (uint32_t number = 0; spare == 0 && shared.tiles.wait(number); shared.tiles.release(number++)) {
        const Tile& tile = shared.tiles[number];
        Block<kKeys, false> block{args.params.problem, tile, {}, {}, tile.columns_end};
#pragma unroll 1
        for (int left = tile.blocks; left > 0; --left, ++step) {
          block.first_column -= kKeys;
          ColumnValues<uint32_t, kKeys> words;
          words.load(RowWords::of_keys(block), block);
          shared.key_ring.acquire(step);
          words.store(shared.dropout_words[shared.key_ring.slot(step)].values);
          shared.key_ring.publish_by_warp(step);
        }
      }
    }
  }

  __device__ __forceinline__ static void compute(const Arguments& args, Shared& shared, int warp) {
    Forward(args, shared, warp).run();
  }

 private:
  __device__ Forward(const Arguments& args, Shared& shared, int warp)
      : args_(args),
        shared_(shared),
        warp_(warp),
        group_(warp / kGroupWarps),
        softmax_(args.params.problem.scale) {}

  __device__ __forceinline__ void run() {
    if (group_ == kGroups - 1) pass_turn();
    for (; shared_.tiles.wait(tile_); ++tile_) {
      const Tile& tile = shared_.tiles[tile_];
      blocks_left_ = warp_uniform(tile.blocks);
      first_key_ = warp_uniform(tile.columns_end);
      unmasked_ = warp_uniform(tile.unmasked[group_]);
      shared_.query_rings[group_].wait(tile_);
      take_step<true>();
      while (blocks_left_ > 0) take_step<false>();
    }

    start_values();
    rows(tile_ - 1).store_statistics(softmax_, out_factors_);
    finish_products<0>(out_, weights_);
    rows(tile_ - 1).store_out(shared_.writers[warp_], out_, out_factors_);
    if (group_ == 0) take_turn();  // The last warpgroup passed one turn more than was taken.
  }

  // A tile's first step also ends the tile before it.
  template <bool First>
  __device__ __forceinline__ void take_step() {
    const bool has_previous = !First || step_ > 0;
    --blocks_left_;
    first_key_ -= kKeys;

    Fragment<kKeys> scores;

    shared_.key_ring.wait(step_);
    take_turn();
    start_product(scores, shared_.queries[group_].rows(), shared_.keys[shared_.key_ring.slot(step_)].rows());
    start_values(has_previous);
    pass_turn();

    if constexpr (First) {
      if (has_previous) rows(tile_ - 1).store_statistics(softmax_, out_factors_);
      rows(tile_).start(softmax_);
      if constexpr (kStagesWords) row_words_ = RowWords(rows(tile_).block(0));
    }
    const bool on_edge = kDecode || !unmasked_.contains({first_key_, first_key_ + kKeys});
    auto block = [&] { return rows(tile_).block(first_key_); };
    const auto dropout = make_dropout(block);
    Visibility<kKeys> visible;
    if (kGeneral || on_edge) visible = find_visible<kGeneral>(block(), on_edge);

    finish_products<1>(scores);
    shared_.key_ring.release(step_);
    if (blocks_left_ == 0) shared_.query_rings[group_].release(tile_);
    if constexpr (kGeneral) {
      to_logits(block(), on_edge, visible, scores, [](float, int, int) {});
    } else if (on_edge) {
      visible.apply(scores);
    }

    // Each warp decides for itself, so the wait lies between two branches: a warpgroup's warps must all reach
    // the same one. Ahead of a single branch, ptxas would move it above the search for the maximum.
    const auto highest = softmax_.highest(scores);
    const bool outgrown = First || softmax_.is_outgrown(highest);
    typename OnlineSoftmax<kGeneral>::PerRow decay;
    if (outgrown) decay = softmax_.raise(highest, scores);
    finish_products<0>(out_, weights_);
    if (!First && outgrown) out_.for_each([&](float& sum, int r, int) { sum *= decay.values[r]; });
    if (has_previous) shared_.value_ring.release(step_ - 1);

    softmax_.absorb(scores);
    dropout.apply(scores);
    weights_.assign(scores);

    if (First && has_previous) {
      rows(tile_ - 1).store_out(shared_.writers[warp_], out_, out_factors_);
      shared_.tiles.release(tile_ - 1);
    }
    out_holds_sum_ = !First;
    ++step_;
  }

  template <class MakeBlock>
  __device__ __forceinline__ auto make_dropout(MakeBlock block) const {
    if constexpr (kStagesWords) {
      // All read now, since their slot is released with the keys.
      return StagedDropout<kKeys, kKeys / 8>(args_.params.problem, row_words_,
                                             shared_.dropout_words[shared_.key_ring.slot(step_)].values);
    } else {
      return Dropout<kKeys, Config::kDropout>(args_.params.problem, block);
    }
  }

  // The very first step has no values yet. It multiplies whatever is in their slot, and the next step
  // overwrites the result; a product under a condition would make ptxas serialise them all.
  __device__ __forceinline__ void start_values(bool loaded = true) {
    if (loaded) shared_.value_ring.wait(step_ - 1);
    start_product(out_, weights_, shared_.values[shared_.value_ring.slot(step_ - 1)].columns(),
                  out_holds_sum_);
  }

  // The warpgroups start their products in turn, so that one's softmax runs under another's products.
  __device__ void take_turn() const {
    if constexpr (kGroups > 1) cutlass::arch::NamedBarrier::sync(2 * kGroupThreads, group_);
  }
  __device__ void pass_turn() const {
    const int next = group_ + 1 == kGroups ? 0 : group_ + 1;
    if constexpr (kGroups > 1) cutlass::arch::NamedBarrier::arrive(2 * kGroupThreads, next);
  }

  __device__ ForwardRows<Config> rows(uint32_t tile) const {
    return {args_.params, args_.scratch, shared_.tiles[tile], warp_, args_.schedule.order.tiles_per_head};
  }

  const Arguments& args_;
  Shared& shared_;
  const int warp_, group_;

  uint32_t tile_ = 0, step_ = 0;  // Counted over the block's life.
  int blocks_left_, first_key_;
  Range unmasked_;
  RowWords row_words_;

  OnlineSoftmax<kGeneral> softmax_;
  PackedFragment<Element, kKeys> weights_{};  // Of the previous step.
  Fragment<kDim> out_{};
  bool out_holds_sum_ = false;
  float out_factors_[2];
};

}  // namespace jfa::attention::sm90
