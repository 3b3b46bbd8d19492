// The tables of kernels, and which of their rows this build holds. Code that CMake generates from each
// kernels.cmake fills them while the library loads. Afterwards they are read-only, and safe to share.
#pragma once

#include <any>
#include <functional>
#include <map>
#include <string_view>
#include <vector>

#include "runtime/plan.h"

struct CUstream_st;

namespace jfa {

using Stream = CUstream_st*;  // cudaStream_t, for code that builds without CUDA.

template <class Row>
struct Kernel : Row {
  std::string_view name;  // <operation>/<family>/<dtype>/...
};

// Every row of a table, built or not.
template <class Row>
std::vector<Kernel<Row>>& table() {
  static std::vector<Kernel<Row>> rows;
  return rows;
}

// Every row of every table as text, for Python: its name, and its columns as "key_dim=64 stages=3".
inline std::vector<std::pair<std::string_view, std::string_view>>& row_descriptions() {
  static std::vector<std::pair<std::string_view, std::string_view>> rows;
  return rows;
}

struct RowRegistration {
  template <class Row>
  RowRegistration(std::string_view name, std::string_view columns, const Row& row) {
    table<Row>().push_back({row, name});
    row_descriptions().emplace_back(name, columns);
  }
};

// Returns null, or what went wrong.
template <class Params>
using Launcher = std::function<const char*(const Params&, const Plan&, Stream)>;

// A `Launcher` for each row that was built.
inline std::map<std::string_view, std::any>& launchers() {
  static std::map<std::string_view, std::any> built;
  return built;
}

template <class Params>
void launch_plan(const Params& params, const Plan& plan, Stream stream) {
  const auto& launcher = std::any_cast<const Launcher<Params>&>(launchers().at(plan.kernel));
  if (const char* error = launcher(params, plan, stream))
    throw std::runtime_error(plan.name() + ": " + error);
}

}  // namespace jfa
