# Finds what the libraries in `torchsmash_parts` link, through the macro `torchsmash_find`. Both the
# build and the installed package include this.
if(NOT TARGET torch)
  torchsmash_find(Torch 2.10)
elseif("build" IN_LIST torchsmash_parts AND Torch_VERSION AND Torch_VERSION VERSION_LESS 2.10)
  message(FATAL_ERROR "torchsmash needs LibTorch 2.10 or later, and yours is ${Torch_VERSION}")
endif()

if("torchsmash" IN_LIST torchsmash_parts)
  torchsmash_find(highs)  # Before 1.8, its package states no version.
endif()
# The runtime is a shared library, whose users need not find these.
if("torchsmash" IN_LIST torchsmash_parts OR "build" IN_LIST torchsmash_parts)
  torchsmash_find(fmt 10)
  torchsmash_find(nlohmann_json 3.11)
endif()
if("build" IN_LIST torchsmash_parts)
  torchsmash_find(hwy 1.3)
  # Only headers, which ship with no CMake package in some distributions.
  find_path(UTFCPP_INCLUDE_DIR utf8/checked.h PATH_SUFFIXES utf8cpp REQUIRED)
endif()

if("hub" IN_LIST torchsmash_parts)
  torchsmash_find(CURL)
  torchsmash_find(LibArchive)
  torchsmash_find(OpenSSL COMPONENTS Crypto)
  torchsmash_find(PNG)

  # None of these ships a CMake package everywhere.
  function(torchsmash_find_library name header)
    find_path(${name}_INCLUDE_DIR ${header})
    find_library(${name}_LIBRARY ${name})
    if(NOT ${name}_INCLUDE_DIR OR NOT ${name}_LIBRARY)
      list(APPEND torchsmash_missing ${name})
      set(torchsmash_missing ${torchsmash_missing} PARENT_SCOPE)
    elseif(NOT TARGET torchsmash_${name})
      add_library(torchsmash_${name} INTERFACE IMPORTED)
      target_include_directories(torchsmash_${name} INTERFACE ${${name}_INCLUDE_DIR})
      target_link_libraries(torchsmash_${name} INTERFACE ${${name}_LIBRARY})
    endif()
  endfunction()
  torchsmash_find_library(pcre2-8 pcre2.h)
  torchsmash_find_library(sndfile sndfile.hh)
  torchsmash_find_library(turbojpeg turbojpeg.h)
  torchsmash_find_library(utf8proc utf8proc.h)
endif()
