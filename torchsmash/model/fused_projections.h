#pragma once

#include <array>
#include <string>
#include <string_view>

namespace torchsmash {

/// vLLM fuses the query, key and value projections into one GEMM, and so the gate and up
/// projections. Returns the name of the first weight in this one's GEMM, which may be its own.
inline std::string first_fused_weight(const std::string& name) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kFirsts = {
      {{"k_proj.weight", "q_proj.weight"},
       {"v_proj.weight", "q_proj.weight"},
       {"up_proj.weight", "gate_proj.weight"}}};
  for (const auto& [own, first] : kFirsts) {
    if (name.ends_with(own)) return name.substr(0, name.size() - own.size()).append(first);
  }
  return name;
}

}  // namespace torchsmash
