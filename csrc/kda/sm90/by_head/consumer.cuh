// A scan's step, for one decay a head. A decay is then a factor of a whole token, and goes onto a product's
// result or its left operand. So q and k are multiplied in bfloat16, exactly and where TMA put them, by a
// left operand in two parts. That takes as long as one product in TF32, and is more precise.
#pragma once

#include "kda/sm90/by_head/operands.cuh"

namespace jfa::kda::sm90::by_head {

// 32 columns of a fragment, as a left operand in two parts.
struct SplitOperand {
  static constexpr int kDepth = 32, kProducts = 2;
  PackedFragment<bfloat16_t, kDepth> high, low;

  template <int Count>
  __device__ __forceinline__ explicit SplitOperand(const Fragment<Count>& from, int part = 0) {
    const float* values = from.values + part * kDepth / 2;
#pragma unroll
    for (int i = 0; i < kDepth / 4; ++i) {
      const SplitPair pair = split_pair(values[2 * i], values[2 * i + 1]);
      high.words[i] = pair.high, low.words[i] = pair.low;
    }
  }

  // Issues the product with the part-th 32 depths of b.
  template <int N, cute::GMMA::Major Major, class Tensor, int Depth>
  __device__ __forceinline__ void issue(Fragment<N>& c, SharedOperand<Major, Tensor, Depth> b, int part,
                                        bool accumulate) {
    const auto layout = b.tensor.layout();
    const SharedOperand<Major, Tensor, kDepth> right{
        cute::make_tensor(b.tensor.data() + layout(0, part * kDepth), layout)};
    issue_wgmma(c, high, right, accumulate);
    issue_wgmma(c, low, right, true);
  }
};

// One for each of this thread's tokens. Where registers allow, they are loaded while a product runs.
struct Factors {
  float values[Tokens::kColumns];

  __device__ __forceinline__ explicit Factors(const float* by_token) {
#pragma unroll
    for (int c = 0; c < Tokens::kColumns; ++c) values[c] = by_token[fragment_column(c)];
  }

  __device__ float operator[](int c) const { return values[c]; }

  __device__ __forceinline__ Tokens times(Tokens x, float constant = 1.f) const {
    x.for_each([&](float& value, int, int c) { value *= constant * values[c]; });
    return x;
  }
};

template <class Traits_>
struct Consumer {
  using Traits = Traits_;
  using Producer = by_head::Producer<Traits>;
  using Operands = typename Producer::Operands;
  using Chunk = typename Columns<Traits>::Chunk;
  using State = typename Columns<Traits>::State;
  static constexpr int kKeys = 0, kQueries = 1;  // The parts of `keys`.

  __device__ __forceinline__ static void step_forward(const ScanParams& p, Columns<Traits>& own,
                                                      Stages<Producer>& stages, int step,
                                                      const Chunk& chunk) {
    const Operands& operands = stages.operands_of(step);
    auto& keys = stages.inputs_of(step).keys;
    Fragment<Traits::kReadRows> read;
    issue_read(read, own.state, keys.rows());
    if constexpr (Traits::kSummary) wait_wgmma<0>(read);  // It is short of registers, and has a twin.
    if (Traits::kReplay && chunk.is_first_of_pair()) own.save_state(chunk, p.states);
    decay(own.state, operands);
    Tokens residual = own.load_tokens(stages.values_of(step));
    const Factors from_start(operands.from_start), to_end(operands.to_end), beta(operands.beta);
    wait_wgmma<0>(read);
    residual.for_each([&](float& x, int r, int c) { x -= from_start[c] * read(r, c); });

    const Tokens errors = solve(operands.inverse, residual, [] {}), u = beta.times(errors);
    Tokens out;
    LeftOperand rounded(u);
    if constexpr (Traits::kHasOutput) issue_tf32(out, rounded, operands.scores, false);
    SplitOperand written(to_end.times(u));
    written.issue(own.state, keys.columns(), kKeys, true);
    if constexpr (Traits::kHasOutput) {
      wait_wgmma<SplitOperand::kProducts>(out);
      out.for_each(
          [&](float& x, int r, int c) { x += p.scale * from_start[c] * read(r, Tokens::kColumns + c); });
      own.store_tokens(stages.values_of(step), out);
    }
    if constexpr (Traits::kReplay) own.save_tokens(chunk, p.errors, errors);
    wait_wgmma<0>(own.state);
  }

  __device__ __forceinline__ static void step_back(const ScanParams& p, Columns<Traits>& own,
                                                   Stages<Producer>& stages, int step, const Chunk& chunk) {
    const Operands& operands = stages.operands_of(step);
    auto& keys = stages.inputs_of(step).keys;
    Tokens read, d_u;
    issue_read(read, own.state, keys.template rows<kChunk>(kKeys));
    const Tokens d_out = own.load_tokens(stages.values_of(step));
    LeftOperand rounded(d_out);
    issue_tf32(d_u, rounded, operands.scores, false);
    if (p.saves && !chunk.is_first_of_pair()) own.save_state(chunk, p.d_states);
    decay(own.state, operands);
    wait_wgmma<0>(read, d_u);
    const Factors from_start(operands.from_start), to_end(operands.to_end), beta(operands.beta);
    d_u.for_each([&](float& x, int r, int c) { x += to_end[c] * read(r, c); });

    const Tokens solved = solve<SplitOperand::kProducts>(operands.inverse, d_u, [&] {
      SplitOperand(from_start.times(d_out, p.scale)).issue(own.state, keys.columns(), kQueries, true);
    });
    const Tokens d_v = beta.times(solved);
    SplitOperand(from_start.times(d_v, -1.f)).issue(own.state, keys.columns(), kKeys, true);
    if (p.saves) own.save_tokens(chunk, p.solved_d_u, solved), own.store_tokens(stages.values_of(step), d_v);
    wait_wgmma<0>(own.state);
  }

 private:
  template <class Rows>
  __device__ __forceinline__ static void issue_read(Fragment<Traits::kReadRows>& read, const State& state,
                                                    Rows keys) {
#pragma unroll
    for (int part = 0; part < Traits::kDim / SplitOperand::kDepth; ++part) {
      if (part > 1)
        wait_wgmma<SplitOperand::kProducts>();  // It frees the registers of the last part but one.
      SplitOperand(state, part).issue(read, keys, part, part > 0);
    }
  }

  __device__ __forceinline__ static void decay(State& state, const Operands& operands) {
    state.for_each([&](float& x, int, int) { x *= operands.from_start[kChunk - 1]; });
    fence_operand(state);
  }
};

}  // namespace jfa::kda::sm90::by_head
