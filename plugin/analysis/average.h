#pragma once

#include "interop/convert/convert.h"

namespace torchcairn {

// A source whose floating-point tensors are the weighted means of those of `sources`, computed as
// they are read. Everything else is the last one's: values, assets, counts of steps, and tensors
// that are integers, quantized or made of parts. No weights mean equal ones.
//
// It serves a conversion with `options`, and throws MismatchError unless all sources have the same
// tensors among what those select.
std::shared_ptr<Source> average_source(std::vector<std::shared_ptr<Source>> sources,
                                       std::vector<double> weights, const ConvertRequest& options);

}  // namespace torchcairn
