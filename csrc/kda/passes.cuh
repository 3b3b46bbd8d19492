// The order of the kernels in each pass, for every family. `Kernels` has these static members:
//
//   kDim
//   matrices(p, stream)       the matrices of every chunk
//   scan<Kind>(p, stream)     one scan of every piece
//   gradients(p, stream)      all gradients but the initial state's; the backward pass alone needs it
#pragma once

#include "kda/chain.cuh"

namespace jfa::kda {

template <class Kernels>
cudaError_t run_forward(const Params& p, cudaStream_t stream) {
  JFA_RETURN_IF_ERROR(Kernels::matrices(p, stream));
  if (has_summaries(p)) {
    JFA_RETURN_IF_ERROR(Kernels::template scan<ScanKind::kSummary>(p, stream));
    JFA_RETURN_IF_ERROR(launch_chain<Kernels>(p, stream));
  }
  return p.only_summarises ? cudaSuccess : Kernels::template scan<ScanKind::kForward>(p, stream);
}

// It computes the states again, so the forward pass saves nothing.
template <class Kernels>
cudaError_t run_backward(const Params& p, cudaStream_t stream) {
  JFA_RETURN_IF_ERROR(Kernels::matrices(p, stream));
  if (has_summaries(p)) {
    JFA_RETURN_IF_ERROR(Kernels::template scan<ScanKind::kSummary>(p, stream));
    JFA_RETURN_IF_ERROR(Kernels::template scan<ScanKind::kReverseSummary>(p, stream));
    JFA_RETURN_IF_ERROR(launch_chain<Kernels>(p, stream));
  }
  if (p.only_summarises) return cudaSuccess;
  JFA_RETURN_IF_ERROR(Kernels::template scan<ScanKind::kReplay>(p, stream));
  JFA_RETURN_IF_ERROR(Kernels::template scan<ScanKind::kReverse>(p, stream));
  return Kernels::gradients(p, stream);
}

}  // namespace jfa::kda
