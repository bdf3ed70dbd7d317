add_cairn_test(file_system_conformance SOURCES conformance_test.cc LIBRARIES torchcairn_core)

if(TARGET torchcairn_remote)
  add_dependencies(file_system_conformance torchcairn_remote)
  target_link_libraries(file_system_conformance PRIVATE torchcairn_arrow)
  target_compile_definitions(file_system_conformance PRIVATE TORCHCAIRN_HAS_ARROW)
  set_target_properties(file_system_conformance PROPERTIES
    BUILD_RPATH $<TARGET_FILE_DIR:torchcairn_remote>)
  add_test(NAME s3_conformance COMMAND
    ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tests/python/support/object_store.py
    $<TARGET_FILE:file_system_conformance> --gtest_brief=1 --gtest_filter=*/s3)
  set_tests_properties(s3_conformance PROPERTIES TIMEOUT 600)
endif()
