add_library(fuzz_targets STATIC
  harness.cc archive_targets.cc branch_target.cc delta_target.cc layout_target.cc manifest_target.cc
  safetensors_target.cc step_index_target.cc tensorflow_target.cc)
target_include_directories(fuzz_targets PUBLIC ${PROJECT_SOURCE_DIR}/tests/cpp)
target_compile_definitions(fuzz_targets PRIVATE SAMPLES="${PROJECT_SOURCE_DIR}/tests/data")
target_link_libraries(fuzz_targets PUBLIC torchcairn_core PRIVATE Crc32c::crc32c ZLIB::ZLIB)

add_cairn_test(fuzz_test SOURCES fuzz_test.cc LIBRARIES fuzz_targets)

# `./dev fuzz` builds these with Clang.
if(CMAKE_CXX_FLAGS MATCHES fuzzer-no-link)
  foreach(target Manifest Delta Layout Safetensors TensorFlow LibTorch Pickled Distributed Ranks
                 StepIndex Branch)
    string(TOLOWER fuzz_${target} name)
    add_executable(${name} main.cc)
    target_compile_definitions(${name} PRIVATE TORCHCAIRN_FUZZ_TARGET=k${target})
    target_link_libraries(${name} PRIVATE fuzz_targets -fsanitize=fuzzer)
  endforeach()
endif()
