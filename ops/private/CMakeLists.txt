target_sources(torchcairn_binding INTERFACE
  conversion.cc
  description.cc
  follower.cc
  key_arguments.cc
  manager.cc
  options.cc
  process.cc
  register.cc
  restoration.cc
  rows.cc
  saving.cc
  series.cc
  source.cc
  task.cc
  weight_feed.cc
  wire.cc
)
