target_sources(torchcairn PRIVATE
  arguments.cc
  checkpoint_verbs.cc
  description.cc
  format_verbs.cc
  manager_verbs.cc
  register.cc
  wire.cc
)
