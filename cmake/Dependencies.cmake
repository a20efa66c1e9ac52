find_package(Torch 2.10 REQUIRED)
find_package(fmt 10 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(hwy 1.3 REQUIRED)
# at::parallel_for is inline, and runs on one thread unless its caller is built with OpenMP.
find_package(OpenMP REQUIRED COMPONENTS CXX)

if(TORCHSMASH_HUB)
  find_package(CURL REQUIRED)
  find_package(CLI11 2 REQUIRED)
  find_package(indicators REQUIRED)

  # Neither ships a CMake package everywhere.
  function(torchsmash_find_library name header)
    find_path(${name}_INCLUDE_DIR ${header} REQUIRED)
    find_library(${name}_LIBRARY ${name} REQUIRED)
    add_library(torchsmash_${name} INTERFACE IMPORTED)
    target_include_directories(torchsmash_${name} INTERFACE ${${name}_INCLUDE_DIR})
    target_link_libraries(torchsmash_${name} INTERFACE ${${name}_LIBRARY})
  endfunction()
  torchsmash_find_library(pcre2-8 pcre2.h)
  torchsmash_find_library(utf8proc utf8proc.h)
endif()
