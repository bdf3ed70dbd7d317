target_sources(torchcairn_core PRIVATE open.cc)
