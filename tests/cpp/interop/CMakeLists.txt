add_cairn_test(interop_test SOURCES interop_test.cc LIBRARIES torchcairn_core)
target_compile_definitions(interop_test PRIVATE SAMPLES="${PROJECT_SOURCE_DIR}/tests/data")
