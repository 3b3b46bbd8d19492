// One way to run a call. An operator's planner lists them, its own choice first.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/errors.h"

namespace jfa {

struct Plan {
  std::string_view kernel;                                 // The name of a row of the operator's table.
  std::vector<std::pair<std::string_view, int>> settings;  // What its launch function leaves open.
  int multiprocessors;
  int64_t workspace_bytes;

  int setting(std::string_view name) const {
    for (const auto& [key, value] : settings) {
      if (key == name) return value;
    }
    fail("the plan for " + std::string(kernel) + " has no setting " + std::string(name));
  }

  // Such as "attention_forward/sm90/bfloat16/d128/general/decode kv_splits=4".
  std::string name() const {
    std::string text(kernel);
    for (const auto& [key, value] : settings) text += " " + std::string(key) + "=" + std::to_string(value);
    return text;
  }
};

}  // namespace jfa
