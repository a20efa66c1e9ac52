// Recognizes the names in configs that were written for Pruna.
#pragma once

#include <string>
#include <string_view>

namespace torchsmash {

/// Throws for an algorithm that only Pruna has, or one of its options, and names the equivalent
/// here.
void refuse_pruna_name(std::string_view name);

/// Returns the Pruna-only algorithm that `key` names or is an option of, or an empty string.
std::string_view pruna_algorithm_of(std::string_view key);

/// Translates Pruna's name for an option of an algorithm that both have. Any other name is returned
/// unchanged.
std::string our_option_name(const std::string& name);

/// Returns true for keys such as "device" and "hqq_backend", which say only how Pruna runs.
bool is_pruna_setting(std::string_view key);

/// Returns true for keys such as "quantizer", under which older configs name an algorithm.
bool is_pruna_group(std::string_view key);

}  // namespace torchsmash
