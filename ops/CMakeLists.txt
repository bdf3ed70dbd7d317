target_include_directories(torchcairn PRIVATE .)
add_subdirectory(public)
add_subdirectory(private)
