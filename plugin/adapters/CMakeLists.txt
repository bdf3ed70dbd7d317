target_sources(torchcairn_binding INTERFACE
  archives.cc
  compiled.cc
  describer.cc
  follower.cc
  manager.cc
  modules.cc
  optimizers.cc
  plain.cc
  restoration.cc
  schedulers.cc
  script.cc
  state.cc
  tensor_array.cc
  tensors.cc
  variables.cc
  functions.cc
)
