// Opens a checkpoint of any format.
#pragma once

#include "checkpoint/source.h"
#include "interop/address.h"
#include "interop/find.h"

namespace torchcairn {

// What the Python package has opened, by the path of the first of its files.
using OpenedInPython = std::map<std::string, std::shared_ptr<Source>>;

// The sets of files that the Python package has to open for `found`, each as one source.
std::vector<Part> parts_for_python(const Found& found);

// Throws UnsupportedError if a part needs Python and is not among `in_python`.
std::shared_ptr<Source> open_found(const Location& location, Found found,
                                   const OpenedInPython& in_python = {});

// These take a manager's run for its latest step, and fail as find_checkpoint() does.
std::shared_ptr<Source> open_source(const std::string& path);
Format format_of(const std::string& path);
// Whether damage to a tensor's bytes can be noticed.
bool has_checksums(const std::string& path);

inline SourceOpener opener_for(std::string path) {
  return [path = std::move(path)] { return open_source(path); };
}

}  // namespace torchcairn
