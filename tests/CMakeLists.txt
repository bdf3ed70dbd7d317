find_package(GTest REQUIRED)

# add_cairn_test(name SOURCES ... LIBRARIES ...)
function(add_cairn_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${test_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
  # Tests spend their time in the library, so they are compiled for speed of compiling.
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE
    torchcairn_settings ${test_LIBRARIES} GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

add_subdirectory(cpp/core)
add_subdirectory(cpp/api)
add_subdirectory(cpp/fuzz)
add_subdirectory(cpp/interop)
add_subdirectory(cpp/remote)
