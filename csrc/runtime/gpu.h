// What a planner knows of a GPU, and which kernels run on it.
#pragma once

#include <vector>

namespace jfa {

struct Gpu {
  int capability;  // As 86 for 8.6.
  int multiprocessors;
};

enum class Family {
  kSm90,  // WGMMA and TMA: Hopper alone.
  kSm80,  // mma.sync and cp.async: Ampere and everything later.
};

// The families that run on a GPU, best first.
inline std::vector<Family> families(int capability) {
  if (capability == 90) return {Family::kSm90, Family::kSm80};
  if (capability >= 80) return {Family::kSm80};
  return {};
}

}  // namespace jfa
