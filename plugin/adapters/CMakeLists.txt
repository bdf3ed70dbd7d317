target_sources(torchcairn_binding INTERFACE
  describer.cc
  manager.cc
  modules.cc
  optimizers.cc
  plain.cc
  restoration.cc
  script.cc
  state.cc
  tensor_array.cc
  tensors.cc
  functions.cc
)
