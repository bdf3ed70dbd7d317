target_include_directories(torchcairn PRIVATE .)
add_subdirectory(shim)
