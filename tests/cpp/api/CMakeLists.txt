add_cairn_test(api_test
  SOURCES data_loader_test.cc manual_test.cc server_test.cc state_test.cc trainer_test.cc
          variables_test.cc verbs_test.cc
  LIBRARIES torchcairn)
add_cairn_test(api_threads_test SOURCES threads_test.cc LIBRARIES torchcairn)

# The C++ side of tests/python/native/test_cpp.py.
add_executable(api_peer peer.cc)
target_compile_options(api_peer PRIVATE -O0)
target_link_libraries(api_peer PRIVATE torchcairn_settings torchcairn)
