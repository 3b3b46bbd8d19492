// The frame that every sm80 attention kernel runs in: one CTA for each tile.
#pragma once

#include "attention/config.cuh"
#include "runtime/launch.h"

namespace jfa::attention::sm80 {

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kCtasPerMultiprocessor)
    attention_kernel(const __grid_constant__ typename Kernel::Arguments args) {
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(bytes);
  // In shared memory, what describes the tile takes no registers from the main loop.
  if (threadIdx.x == 0) Kernel::describe_tile(args, shared);
  __syncthreads();
  Kernel(args, shared).run();
}

template <class Kernel>
cudaError_t launch_attention(const typename Kernel::Arguments& args, cudaStream_t stream) {
  static_assert(sizeof(typename Kernel::Shared) <= kMaxSm80SharedBytes);
  return launch(attention_kernel<Kernel>,
                {args.schedule.order.count(), Kernel::kThreads, sizeof(typename Kernel::Shared)}, stream,
                args);
}

}  // namespace jfa::attention::sm80
