add_cairn_test(interop_test SOURCES interop_test.cc LIBRARIES torchcairn_core Crc32c::crc32c)
target_compile_definitions(interop_test PRIVATE SAMPLES="${PROJECT_SOURCE_DIR}/tests/data")

# The C++ side of tests/python/formats/test_libtorch_files.py.
add_executable(libtorch_peer libtorch_peer.cc)
target_compile_options(libtorch_peer PRIVATE -O0)
target_link_libraries(libtorch_peer PRIVATE torchcairn_settings torchcairn)
