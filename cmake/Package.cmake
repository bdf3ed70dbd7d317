install(TARGETS torchcairn LIBRARY DESTINATION lib)
install(DIRECTORY plugin/include/torchcairn DESTINATION include)
