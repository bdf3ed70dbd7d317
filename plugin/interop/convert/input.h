#pragma once

#include "interop/convert/convert.h"

namespace torchcairn {

// Opens a source of a conversion and holds its files, since a live run may prune it meanwhile.
// Narrows the audience in `options` to those who may read it.
std::shared_ptr<Source> open_to_convert(const Location& location, Found found,
                                        ConvertRequest& options, const OpenOptions& opening = {});

}  // namespace torchcairn
