// The frame that both passes run in: one thread block for each tile.
#pragma once

#include "attention/schedule/schedule.h"
#include "runtime/launch.h"

namespace jfa::attention::sm80 {

// Registers allow 8 warps on an SM.
template <class Kernel>
constexpr int kCtasPerMultiprocessor = 256 / Kernel::kThreads;

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, kCtasPerMultiprocessor<Kernel>)
    attention_kernel(const __grid_constant__ typename Kernel::Arguments args) {
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(bytes);
  // In shared memory, what describes the tile takes no registers from the main loop.
  if (threadIdx.x == 0) Kernel::describe_tile(args, shared);
  __syncthreads();
  Kernel(args, shared).run();
}

// How many tiles run at once, which is what a schedule has to keep level.
template <class Kernel>
cudaError_t count_resident_ctas(int& count) {
  JFA_RETURN_IF_ERROR(count_multiprocessors(count));
  count *= kCtasPerMultiprocessor<Kernel>;
  return cudaSuccess;
}

template <class Kernel>
cudaError_t launch_attention(const typename Kernel::Arguments& args, cudaStream_t stream) {
  static_assert(sizeof(typename Kernel::Shared) <= kMaxSm80SharedBytes);
  return launch(attention_kernel<Kernel>,
                {args.schedule.order.count(), Kernel::kThreads, sizeof(typename Kernel::Shared)}, stream,
                args);
}

}  // namespace jfa::attention::sm80
