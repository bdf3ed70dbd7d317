include(${CMAKE_CURRENT_LIST_DIR}/LibTorch.cmake)

find_package(Threads REQUIRED)
find_package(Python COMPONENTS Interpreter QUIET)

# Sets `result` to the directory of a package of the Python at hand, or to nothing. pip hides the
# user's packages from a build through environment variables, and -E ignores those.
function(find_python_package result name)
  set(${result} "" PARENT_SCOPE)
  foreach(flag -B -E)
    execute_process(
      COMMAND ${Python_EXECUTABLE} ${flag} -c
        "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
      OUTPUT_VARIABLE directory OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    if(directory)
      set(${result} ${directory} PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

# LibTorch is the one that this Python imports. A build without the Python package may name another
# with Torch_DIR or the prefix path.
if(Python_FOUND)
  find_python_package(torch_package torch)
endif()
if(TORCHCAIRN_PYTHON AND NOT torch_package)
  message(FATAL_ERROR
    "torchcairn is built against the torch that it will run with, and this build sees none. Run:\n"
    "  pip install torch scikit-build-core\n"
    "  pip install --no-build-isolation <torchcairn's directory or URL>\n")
elseif(TORCHCAIRN_PYTHON AND EXISTS ${torch_package}/share/cmake/Torch)
  set(Torch_DIR ${torch_package}/share/cmake/Torch CACHE PATH "LibTorch's package file" FORCE)
elseif(torch_package)
  # conda keeps LibTorch outside the package.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -E -c "import torch; print(torch.utils.cmake_prefix_path)"
    OUTPUT_VARIABLE torch_prefix OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
torchcairn_find_libtorch(${torch_prefix})
if(NOT Torch_FOUND)
  message(FATAL_ERROR "torchcairn needs LibTorch. Run `pip install torch`, or pass "
    "-DCMAKE_PREFIX_PATH=<the directory of an unpacked LibTorch>")
endif()

add_library(torchcairn_torch INTERFACE)
target_link_libraries(torchcairn_torch INTERFACE torch)

# {fmt} comes with LibTorch. The link shows it to the core without the rest of LibTorch's headers.
find_path(FMT_INCLUDE_DIR fmt/base.h HINTS ${TORCH_INCLUDE_DIRS} REQUIRED)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/borrowed)
file(CREATE_LINK ${FMT_INCLUDE_DIR}/fmt ${PROJECT_BINARY_DIR}/borrowed/fmt SYMBOLIC)

# Debian's Protobuf has no package file of its own.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE QUIET)
  if(TARGET protobuf::libprotobuf-lite)
    # The messages need no more than the lite runtime, which keeps no registry to clash over.
    set_target_properties(protobuf::libprotobuf PROPERTIES
      IMPORTED_LOCATION ${Protobuf_LITE_LIBRARY} IMPORTED_LOCATION_RELEASE ${Protobuf_LITE_LIBRARY})
  endif()
endif()
find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(NOT TARGET protobuf::libprotobuf OR NOT TARGET protobuf::protoc OR NOT XXHASH_INCLUDE_DIR)
  file(STRINGS ${PROJECT_SOURCE_DIR}/tools/debian-packages.txt packages REGEX "^[a-z]")
  list(JOIN packages " " packages)
  message(FATAL_ERROR "torchcairn needs Protobuf, xxHash and a few other libraries. On Debian or "
    "Ubuntu, run:\n  sudo apt-get install ${packages}\n")
endif()
