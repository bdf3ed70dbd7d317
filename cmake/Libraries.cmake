# Finds all libraries but LibTorch and the remote driver's, after fetching them if the system lacks any. Sets
# `bundles_libraries` if the installation has to bring them along.

set(TORCHCAIRN_FETCH AUTO CACHE STRING "Take the libraries from conda-forge: ON, OFF or AUTO")

# These builds ask no more of the system's C and C++ runtimes than manylinux_2_28 allows.
set(packages
  cli11=2.7.2 fmt=12.1.0 libcrc32c=1.1.2 libprotobuf=3.21.10 nlohmann_json=3.12.0 patchelf=0.19.2
  snappy=1.2.2 xxhash=0.8.3 zlib=1.3.2 zstd=1.5.7)

function(find_missing_libraries result)
  find_program(has_protoc protoc NO_CACHE)
  find_path(has_Protobuf google/protobuf/message_lite.h NO_CACHE)
  find_path(has_Snappy snappy.h NO_CACHE)
  find_path(has_xxHash xxhash.h NO_CACHE)
  find_path(has_zlib zlib.h NO_CACHE)
  find_path(has_zstd zstd.h NO_CACHE)
  find_path(has_fmt fmt/base.h HINTS ${TORCH_INCLUDE_DIRS} NO_CACHE)
  find_package(CLI11 2.1 QUIET)
  find_package(Crc32c CONFIG QUIET)
  find_package(nlohmann_json 3.11 QUIET)
  foreach(name protoc Protobuf Snappy xxHash zlib zstd fmt CLI11 Crc32c nlohmann_json)
    if(NOT has_${name} AND NOT ${name}_FOUND)
      list(APPEND missing ${name})
    endif()
  endforeach()
  list(JOIN missing ", " missing)
  set(${result} "${missing}" PARENT_SCOPE)
endfunction()

# Sets `prefix` to the directory with the packages that follow, and `complaint` if that fails.
function(fetch_packages prefix complaint)
  string(SHA256 name "${ARGN}")
  string(SUBSTRING ${name} 0 12 name)
  set(directory ${PROJECT_BINARY_DIR}/fetched/${name})
  set(${prefix} ${directory} PARENT_SCOPE)
  if(EXISTS ${directory}/.complete)
    return()
  endif()
  message(STATUS "Fetching libraries from conda-forge")
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fetch.py
            ${directory} ${PROJECT_BINARY_DIR}/fetched/cache ${ARGN}
    RESULT_VARIABLE failed ERROR_VARIABLE errors)
  if(failed)
    string(REGEX REPLACE "^Traceback[^\n]*\n( [^\n]*\n)*" "" errors "${errors}")
    string(CONCAT text "torchcairn could not fetch its libraries from conda-forge:\n  ${errors}"
      "That takes a Python with py-rattler (`pip install py-rattler`), and the network or a mirror "
      "named in TORCHCAIRN_CONDA_CHANNEL.")
    set(${complaint} "${text}" PARENT_SCOPE)
  else()
    file(TOUCH ${directory}/.complete)
  endif()
endfunction()

if(TORCHCAIRN_FETCH STREQUAL AUTO OR NOT TORCHCAIRN_FETCH)
  find_missing_libraries(missing)
  set(advice "The system lacks ${missing}. With those installed, nothing is fetched.")
endif()
if(missing AND NOT TORCHCAIRN_FETCH)
  message(FATAL_ERROR "torchcairn needs ${missing}. Install them, or pass -DTORCHCAIRN_FETCH=AUTO")
elseif(missing OR (TORCHCAIRN_FETCH AND NOT TORCHCAIRN_FETCH STREQUAL AUTO))
  fetch_packages(fetched failure ${packages})
  if(failure)
    message(FATAL_ERROR "${failure} ${advice}")
  endif()
  list(PREPEND CMAKE_PREFIX_PATH ${fetched})
endif()

find_package(Threads REQUIRED)
find_package(CLI11 2.1 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(ZLIB REQUIRED)
find_package(Crc32c CONFIG REQUIRED)
find_path(SNAPPY_INCLUDE_DIR snappy.h REQUIRED)
find_library(SNAPPY_LIBRARY snappy REQUIRED)
find_path(ZSTD_INCLUDE_DIR zstd.h REQUIRED)
find_library(ZSTD_LIBRARY zstd REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

# A wheel has to work where the development packages are absent. What comes from a conda
# environment is that environment's to supply.
if(fetched OR (SKBUILD AND NOT EXISTS ${XXHASH_INCLUDE_DIR}/../conda-meta))
  set(bundles_libraries ON)
endif()

# Debian's Protobuf has no package file of its own.
if(NOT fetched)
  find_package(Protobuf CONFIG QUIET)
endif()
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
  # The messages need no more than the lite runtime, which keeps no registry to clash over.
  set_target_properties(protobuf::libprotobuf PROPERTIES
    IMPORTED_LOCATION ${Protobuf_LITE_LIBRARY} IMPORTED_LOCATION_RELEASE ${Protobuf_LITE_LIBRARY})
endif()

# {fmt} also comes with LibTorch. The core and every binding must see the same one, so it gets a
# directory to itself, which is searched first.
find_path(FMT_INCLUDE_DIR fmt/base.h HINTS ${TORCH_INCLUDE_DIRS} REQUIRED)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/borrowed)
file(CREATE_LINK ${FMT_INCLUDE_DIR}/fmt ${PROJECT_BINARY_DIR}/borrowed/fmt SYMBOLIC)
