target_sources(torchcairn PRIVATE tensors.cc)
