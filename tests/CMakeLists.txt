find_package(GTest REQUIRED)

# add_cairn_test(name SOURCES ... LIBRARIES ...)
function(add_cairn_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "SHARDS" "SOURCES;LIBRARIES")
  add_executable(${name} ${test_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
  # Tests spend their time in the library, so they are compiled for speed of compiling.
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE
    torchcairn_settings ${test_LIBRARIES} GTest::gmock GTest::gtest_main)
  if(NOT test_SHARDS)
    set(test_SHARDS 1)
  endif()
  # GoogleTest deals its tests out among the shards, which CTest runs side by side.
  math(EXPR last "${test_SHARDS} - 1")
  foreach(shard RANGE ${last})
    add_test(NAME ${name}_${shard} COMMAND ${name} --gtest_brief=1)
    set_tests_properties(${name}_${shard} PROPERTIES TIMEOUT 600
      ENVIRONMENT "GTEST_TOTAL_SHARDS=${test_SHARDS};GTEST_SHARD_INDEX=${shard}")
  endforeach()
endfunction()

add_subdirectory(cpp/core)
add_subdirectory(cpp/api)
add_subdirectory(cpp/device)
add_subdirectory(cpp/fuzz)
add_subdirectory(cpp/interop)
add_subdirectory(cpp/remote)

# Other builds compile files in batches, where two files' private names can clash. This compiles
# each target's files as one.
add_custom_target(unity_check)
foreach(target torchcairn_core torchcairn_command torchcairn)
  get_target_property(sources ${target} SOURCES)
  get_target_property(directory ${target} SOURCE_DIR)
  if(NOT sources)
    get_target_property(sources torchcairn_binding INTERFACE_SOURCES)
  endif()
  list(FILTER sources INCLUDE REGEX "\\.cc$")
  list(FILTER sources EXCLUDE REGEX "base/text")
  list(TRANSFORM sources PREPEND ${directory}/ REGEX "^[^/]")
  add_library(${target}_as_one OBJECT EXCLUDE_FROM_ALL ${sources})
  set_target_properties(${target}_as_one PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 EXPORT_COMPILE_COMMANDS OFF)
  foreach(property INCLUDE_DIRECTORIES COMPILE_DEFINITIONS)
    set_target_properties(${target}_as_one PROPERTIES
      ${property} $<TARGET_PROPERTY:${target},${property}>)
  endforeach()
  target_include_directories(${target}_as_one PRIVATE ${TORCH_INCLUDE_DIRS})
  target_compile_options(${target}_as_one PRIVATE -O0 -w)
  add_dependencies(${target}_as_one torchcairn_proto)
  add_dependencies(unity_check ${target}_as_one)
endforeach()
