// Ping-pong scheduling, from FlashAttention-3: consumer warpgroups issue their WGMMAs in turn, so that one's
// softmax runs under another's products.
#pragma once

#include <cutlass/arch/barrier.h>

#include "arch/sm90/wgmma.cuh"

namespace jfa::sm90 {

// The named barriers of a CTA, after those that CUTLASS reserves.
enum NamedBarriers : uint32_t {
  kPingPongBarrier = 0,  // One for each consumer. It waits there, and the consumer before it arrives.
};

template <int Consumers>
struct PingPong {
  // Before the first wait(): the last consumer gives the first one its turn.
  __device__ static void begin(int consumer) {
    if (consumer == Consumers - 1) signal(consumer);
  }

  __device__ static void wait(int consumer) {
    if constexpr (Consumers > 1) cutlass::arch::NamedBarrier::sync(kThreads, kPingPongBarrier + consumer);
  }

  __device__ static void signal(int consumer) {
    const int next = consumer + 1 == Consumers ? 0 : consumer + 1;
    if constexpr (Consumers > 1) cutlass::arch::NamedBarrier::arrive(kThreads, kPingPongBarrier + next);
  }

  // After the last signal(): the first consumer takes the turn that is left over.
  __device__ static void end(int consumer) {
    if (consumer == 0) wait(consumer);
  }

 private:
  static constexpr int kThreads = 2 * kWarpgroupThreads;  // One warpgroup waits, and one arrives.
};

}  // namespace jfa::sm90
