# The accelerator that tests/device/ runs on. tools/gpu/bundle.py compiles these files too.
add_library(simulated_device MODULE backend.cc driver.cc memory.cc operators.cc streams.cc)
target_compile_options(simulated_device PRIVATE -O0)
target_link_libraries(simulated_device PRIVATE torchcairn_settings libtorch${torch_minors})
