// Paged attention on the sm80 family, for decoding and prefill alike. It is the loop of
// attention/forward/sm80/kernel.cuh, with a CTA for each tile, and a page looked up for each key. A key that
// the tile does not see is not read, and its row becomes zeros.
#pragma once

#include "arch/sm80/mma.cuh"
#include "paged/combine.cuh"
#include "paged/list.cuh"

namespace jfa::paged::sm80 {

using namespace jfa::sm80;

template <class Entry>
class Attention {
  static constexpr Row kRow = Entry::kRow;
  static constexpr int kDim = kRow.key_dim, kKeys = kRow.block_keys;
  using Element = ElementOf<kRow.dtype>;

 public:
  static constexpr int kThreads = kRow.tile_rows / kWarpRows * kWarpThreads;
  static_assert(kRow.page_bits == 16 && kKeys <= kThreads);

  struct Shared {
    SharedMatrix<Element, kRow.tile_rows, kDim> queries;
    SharedMatrix<Element, kKeys, kDim> keys, values;
    ScaledTile tile;
    int slots[2][kKeys];  // Of this block's keys and the next one's, among all pages. -1 for none.
  };

  __device__ Attention(const Work& work, Shared& shared)
      : work_(work),
        shared_(shared),
        tile_(shared.tile),
        rows_{work, shared.tile, warp_index() * kWarpRows} {}

  __device__ __forceinline__ void run() {
    const Params& p = work_.params;
    int block = warp_uniform(tile_.blocks) - 1;
    store_slot(block, find_slot(block));
    start_copying_queries();
    __syncthreads();
    start_copying(shared_.keys, p.key_pages, p.key_dim, block);
    rows_.start(softmax_);
    // In decoding, most warps have no rows, and only copy.
    const bool has_rows = warp_uniform(rows_.exists(0));
    const Range unmasked = rows_.unmasked();

#pragma unroll 1
    for (; block >= 0; --block) {
      const int next_slot = find_slot(block - 1), first_key = tile_.first_key + block * kKeys;
      finish_copies();  // The keys are here, and every warp has finished with the last values.
      start_copying(shared_.values, p.values(), p.value_page_dim(), block);

      Fragment<kKeys> scores[1] = {};
      if (has_rows) add_product<kDim>(scores, shared_.queries.rows(rows_.first), shared_.keys.rows());
      store_slot(block - 1, next_slot);
      finish_copies();  // The values are here, and every warp has finished with the keys.
      if (block > 0) start_copying(shared_.keys, p.key_pages, p.key_dim, block - 1);
      if (!has_rows) continue;

      if (tile_.scaling.needs_pass) tile_.scaling.apply(scores[0], p.soft_cap != 0);
      if (!unmasked.contains(Range{first_key, first_key + kKeys})) {
        rows_.template visibility<kKeys>(first_key).apply(scores[0]);
      }
      add_weighted_values(scores[0]);
    }

    float factors[2];
    ShufflingRowWriter writer;
    rows_.store_statistics(softmax_, factors);
    rows_.store_out(writer, out_[0], factors);
  }

 private:
  // Thread i looks up key i of the block.
  __device__ int find_slot(int block) const {
    const Params& p = work_.params;
    const int key = tile_.first_key + block * kKeys + threadIdx.x;
    if (threadIdx.x >= kKeys || !tile_.keys.contains(key)) return -1;
    return p.page(tile_.sequence, unsigned(key) / p.page_size) * p.page_size + unsigned(key) % p.page_size;
  }

  __device__ void store_slot(int block, int slot) {
    if (threadIdx.x < kKeys) shared_.slots[block & 1][threadIdx.x] = slot;
  }

  __device__ __forceinline__ void start_copying_queries() {
    const TileRows<Element, false> all{work_, tile_, 0};
    const Params& p = work_.params;
    start_copy<kThreads>(shared_.queries, p.key_dim, [&](int row) {
      const int64_t index = all.exists(row) ? all.index(row) : 0;
      return RowAddress<const Element>{static_cast<const Element*>(p.query) + index * p.key_dim,
                                       all.exists(row)};
    });
  }

  __device__ __forceinline__ void start_copying(SharedMatrix<Element, kKeys, kDim>& to, const void* pages,
                                                int dim, int block) {
    const Element* first = static_cast<const Element*>(pages) + tile_.kv_head * dim;
    const int stride = work_.params.kv_heads * dim;
    start_copy<kThreads>(to, dim, [&](int row) {
      const int slot = shared_.slots[block & 1][row];
      return RowAddress<const Element>{first + int64_t{larger(slot, 0)} * stride, slot >= 0};
    });
  }

  __device__ __forceinline__ void add_weighted_values(Fragment<kKeys>& scores) {
    const PerRow highest = softmax_.highest(scores);
    if (softmax_.needs_rescale(highest)) {
      const PerRow correction = softmax_.update_max(highest, scores);
      out_[0].for_each([&](float& sum, int r, int) { sum *= correction.values[r]; });
    }
    softmax_.exponentiate(scores);
    PackedFragment<Element, kKeys> weights[1];
    weights[0].assign(scores);
    add_product<kKeys>(out_, weights, shared_.values.columns());
  }

  const Work& work_;
  Shared& shared_;
  const ScaledTile& tile_;
  const TileRows<Element, false> rows_;

  Softmax softmax_;
  Fragment<kDim> out_[1] = {};
};

template <class Entry>
__global__ void __launch_bounds__(Attention<Entry>::kThreads, ctas_per_multiprocessor(Entry::kRow))
    attention_kernel(const __grid_constant__ Work work) {
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<typename Attention<Entry>::Shared*>(bytes);
  if (blockIdx.x >= work.workspace.counts->tiles) return;
  if (threadIdx.x == 0) shared.tile = ScaledTile(work, blockIdx.x);
  __syncthreads();
  Attention<Entry>(work, shared).run();
}

template <class Entry>
cudaError_t launch_attention(const Launch& call, const Plan& plan, cudaStream_t stream) {
  using Kernel = Attention<Entry>;
  static_assert(sizeof(typename Kernel::Shared) <= kMaxSm80SharedBytes);
  const Work work(call.params, Entry::kRow, plan.multiprocessors);
  const int most_tiles = work.schedule.most_entries * work.schedule.groups;
  JFA_RETURN_IF_ERROR(launch_list(work, false, stream));
  JFA_RETURN_IF_ERROR(launch(attention_kernel<Entry>,
                             {most_tiles, Kernel::kThreads, sizeof(typename Kernel::Shared)}, stream, work));
  return launch_combine<ElementOf<Entry::kRow.dtype>>(work, false, stream);
}

}  // namespace jfa::paged::sm80
