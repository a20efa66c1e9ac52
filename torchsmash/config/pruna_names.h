// For those who come from Pruna.
#pragma once

#include <string>
#include <string_view>

namespace torchsmash {

/// Throws for the name of an algorithm that only Pruna has, or of one of its options, and names
/// what does the same here.
void refuse_pruna_name(std::string_view name);

/// The algorithm that only Pruna has, and that `key` names or is an option of; or else empty.
std::string_view pruna_algorithm_of(std::string_view key);

/// Our name for an option of an algorithm that both have. Any other name is returned as it is.
std::string our_option_name(const std::string& name);

/// Such as "device" and "hqq_backend", which Pruna saves, and which say only how it runs.
bool is_pruna_setting(std::string_view key);

/// Such as "quantizer", the key under which older configs name an algorithm.
bool is_pruna_group(std::string_view key);

}  // namespace torchsmash
