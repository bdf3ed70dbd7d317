find_package(Threads REQUIRED)

# Debian's Protobuf has no package file of its own.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()

find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

# LibTorch is the one that the Python at hand imports, unless Torch_DIR or the prefix path says so.
find_package(Python COMPONENTS Interpreter QUIET)
if(Python_FOUND)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import torch; print(torch.utils.cmake_prefix_path)"
    OUTPUT_VARIABLE torch_prefix OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_package(Torch REQUIRED HINTS ${torch_prefix})

add_library(torchcairn_torch INTERFACE)
target_link_libraries(torchcairn_torch INTERFACE torch)
