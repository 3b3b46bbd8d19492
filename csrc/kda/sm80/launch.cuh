// The kernels of each pass, in order. The backward pass starts again from the inputs, so nothing else is
// kept.
#pragma once

#include "kda/sm80/gradients.cuh"
#include "kda/sm80/matrices.cuh"
#include "kda/sm80/scan.cuh"
#include "runtime/launch.h"

namespace jfa::kda::sm80 {

template <class Stage>
__global__ void __launch_bounds__(Stage::kThreads, Stage::kMinBlocks)
    kda_kernel(const __grid_constant__ Params p) {
  Stage::run(p);
}

template <class Stage>
cudaError_t launch_stage(const Params& p, int blocks_per_head, cudaStream_t stream) {
  constexpr size_t kBytes = sizeof(typename Stage::Shared);
  static_assert(kBytes <= kMaxSm80SharedBytes);
  return launch(kda_kernel<Stage>, {p.batch * p.heads * blocks_per_head, Stage::kThreads, kBytes}, stream, p);
}

template <class Config, Pass Which>
cudaError_t launch_scan(const Params& p, cudaStream_t stream) {
  return launch_stage<Scan<Config, Which>>(p, Scan<Config, Which>::kBlocksPerHead, stream);
}

template <class Config>
cudaError_t launch_forward(const Params& p, cudaStream_t stream) {
  JFA_RETURN_IF_ERROR(launch_stage<Matrices<Config>>(p, p.chunks(), stream));
  return launch_scan<Config, Pass::kForward>(p, stream);
}

template <class Config>
cudaError_t launch_backward(const Params& p, cudaStream_t stream) {
  JFA_RETURN_IF_ERROR(launch_stage<Matrices<Config>>(p, p.chunks(), stream));
  JFA_RETURN_IF_ERROR((launch_scan<Config, Pass::kReplay>(p, stream)));
  JFA_RETURN_IF_ERROR((launch_scan<Config, Pass::kReverse>(p, stream)));
  return launch_stage<Gradients<Config>>(p, p.chunks(), stream);
}

}  // namespace jfa::kda::sm80
