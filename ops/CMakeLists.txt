target_include_directories(torchcairn_binding INTERFACE .)
add_subdirectory(public)
add_subdirectory(private)
