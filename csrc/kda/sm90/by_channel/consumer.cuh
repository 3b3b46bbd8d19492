// A scan's step, for a decay in each channel. The decays are in the right operands, and all products in TF32.
// Stores and the state's decay stand between a product's issue and its wait, where they are free.
#pragma once

#include "kda/sm90/by_channel/operands.cuh"

namespace jfa::kda::sm90::by_channel {

template <class Traits_>
struct Consumer {
  using Traits = Traits_;
  using Producer = by_channel::Producer<Traits>;
  using Operands = typename Producer::Operands;
  using Chunk = typename Columns<Traits>::Chunk;

  __device__ __forceinline__ static void step_forward(const ScanParams& p, Columns<Traits>& own,
                                                      Stages<Producer>& stages, int step,
                                                      const Chunk& chunk) {
    const Operands& operands = stages.operands_of(step);
    auto& state = own.state;
    Fragment<Traits::kReadRows> read;
    issue_read(read, state, operands);
    if constexpr (Traits::kSummary) wait_wgmma<0>(read);  // It is short of registers, and has a twin.
    if (Traits::kReplay && chunk.is_first_of_pair()) own.save_state(chunk, p.states);
    state = scaled(state, operands.decay);
    fence_operand(state);
    wait_wgmma<0>(read);
    Tokens residual = own.load_tokens(stages.values_of(step));
    residual.for_each([&](float& x, int r, int c) { x += read(r, c); });

    Tokens errors = solve(operands.inverse, residual, [] {});
    LeftOperand u(scaled(errors, operands.beta));
    if constexpr (Traits::kHasOutput) {
      Tokens out;
      issue_tf32(out, u, operands.scores, false);
      issue_tf32(state, u, operands.update[0], true);
      wait_wgmma<1>(out);
      out.for_each([&](float& x, int r, int c) { x += read(r, Tokens::kColumns + c); });
      own.store_tokens(stages.values_of(step), out);
    } else {
      issue_tf32(state, u, operands.update[0], true);
      if constexpr (Traits::kReplay) own.save_tokens(chunk, p.errors, errors);
    }
    wait_wgmma<0>(state);
  }

  __device__ __forceinline__ static void step_back(const ScanParams& p, Columns<Traits>& own,
                                                   Stages<Producer>& stages, int step, const Chunk& chunk) {
    const Operands& operands = stages.operands_of(step);
    auto& state = own.state;
    Tokens d_u;
    issue_read(d_u, state, operands);
    LeftOperand d_out(own.load_tokens(stages.values_of(step)));
    issue_tf32(d_u, d_out, operands.scores, true);
    if (p.saves && !chunk.is_first_of_pair()) own.save_state(chunk, p.d_states);
    state = scaled(state, operands.decay);
    fence_operand(state);
    wait_wgmma<0>(d_u);

    Tokens solved =
        solve<1>(operands.inverse, d_u, [&] { issue_tf32(state, d_out, operands.update[1], true); });
    Tokens d_v = scaled(solved, operands.beta);
    LeftOperand left(d_v);
    issue_tf32(state, left, operands.update[0], true);
    if (p.saves) own.save_tokens(chunk, p.solved_d_u, solved), own.store_tokens(stages.values_of(step), d_v);
    wait_wgmma<0>(state);
  }

 private:
  __device__ __forceinline__ static void issue_read(Fragment<Traits::kReadRows>& read,
                                                    const Fragment<Traits::kDim>& state,
                                                    const Operands& operands) {
#pragma unroll
    for (int tile = 0; tile < Producer::kTeamWarps; ++tile) {
      LeftOperand left(state, tile * kWarpThreads);
      issue_tf32(read, left, operands.read[tile], tile > 0);
    }
  }
};

}  // namespace jfa::kda::sm90::by_channel
