cmake_minimum_required(VERSION 3.25)
project(torchcairn VERSION 0.3.0 LANGUAGES C CXX)

option(TORCHCAIRN_DEVELOPER "Build the tests and benchmarks" OFF)
option(TORCHCAIRN_WERROR "Make the compiler's warnings errors" ${TORCHCAIRN_DEVELOPER})
option(TORCHCAIRN_PYTHON "Install the Python package around the library" OFF)
if(SKBUILD)
  set(TORCHCAIRN_PYTHON ON)
endif()

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Most of a file's time goes to its headers and the templates in them, so files are compiled in
# batches. A developer changes one file at a time; `./dev lint` checks that they go together.
if(NOT TORCHCAIRN_DEVELOPER AND NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 28)
# From lib/ and bin/: torchcairn's own libraries, then where the build found each of the others.
set(CMAKE_INSTALL_RPATH $ORIGIN/../lib)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
# The other components are `command` and `remote`.
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)

include(cmake/ChooseTorch.cmake)
include(cmake/Libraries.cmake)
include(cmake/Bundle.cmake)

# What all of torchcairn's own code is compiled with.
add_library(torchcairn_settings INTERFACE)
target_include_directories(torchcairn_settings INTERFACE plugin plugin/include)
target_include_directories(torchcairn_settings SYSTEM INTERFACE ${PROJECT_BINARY_DIR}/borrowed)
target_compile_options(torchcairn_settings INTERFACE
  -Wall -Wextra $<$<BOOL:${TORCHCAIRN_WERROR}>:-Werror>)

# All that is installed, without the tests.
add_custom_target(torchcairn_product)
add_dependencies(torchcairn_product torchcairn)

add_subdirectory(proto)
add_subdirectory(plugin)
add_subdirectory(ops)
if(TORCHCAIRN_PYTHON)
  add_subdirectory(python_shim)
endif()

include(cmake/Package.cmake)

if(TORCHCAIRN_DEVELOPER)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
