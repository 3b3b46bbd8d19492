// The order of the kernels in each pass, for every family. `Kernels` has these static members:
//
//   kDim
//   kOverlaps                 whether a summary can run beside the scan that was launched before it
//   matrices(p, stream)       the matrices of every chunk, unless the scans make their own
//   scan<Kind>(p, stream)     one scan of the pieces in p.share
//   gradients(p, stream)      all gradients but the initial state's; the backward pass alone needs it
#pragma once

#include "kda/chain.cuh"

namespace jfa::kda {

// `p` for the launches that follow the matrices.
template <class Kernels>
Params with_share(Params p) {
  p.share = Kernels::kOverlaps && can_scan_first_early(p) ? Share::kRest : Share::kAll;
  return p;
}

template <class Kernels, ScanKind Summary, ScanKind Scan>
cudaError_t summarise(const Params& p, cudaStream_t stream) {
  if (p.share == Share::kRest) {
    Params first = p;
    first.share = Share::kFirst;
    JFA_RETURN_IF_ERROR(Kernels::template scan<Scan>(first, stream));
  }
  return Kernels::template scan<Summary>(p, stream);
}

template <class Kernels>
cudaError_t run_forward(Params p, cudaStream_t stream) {
  JFA_RETURN_IF_ERROR(Kernels::matrices(p, stream));
  p = with_share<Kernels>(p);
  if (has_summaries(p)) {
    JFA_RETURN_IF_ERROR(summarise<Kernels, ScanKind::kSummary, ScanKind::kForward>(p, stream));
    JFA_RETURN_IF_ERROR(launch_chain<Kernels>(p, stream));
  }
  return p.only_summarises ? cudaSuccess : Kernels::template scan<ScanKind::kForward>(p, stream);
}

// It computes the states again, so the forward pass saves nothing.
template <class Kernels>
cudaError_t run_backward(Params p, cudaStream_t stream) {
  JFA_RETURN_IF_ERROR(Kernels::matrices(p, stream));
  p = with_share<Kernels>(p);
  if (has_summaries(p)) {
    JFA_RETURN_IF_ERROR(summarise<Kernels, ScanKind::kSummary, ScanKind::kReplay>(p, stream));
    JFA_RETURN_IF_ERROR(summarise<Kernels, ScanKind::kReverseSummary, ScanKind::kReverse>(p, stream));
    JFA_RETURN_IF_ERROR(launch_chain<Kernels>(p, stream));
  }
  if (p.only_summarises) return cudaSuccess;
  JFA_RETURN_IF_ERROR(Kernels::template scan<ScanKind::kReplay>(p, stream));
  JFA_RETURN_IF_ERROR(Kernels::template scan<ScanKind::kReverse>(p, stream));
  return Kernels::gradients(p, stream);
}

}  // namespace jfa::kda
