#pragma once

#include <ATen/core/Tensor.h>

#include "torchcairn/value.h"

namespace torchcairn {

// The list, or the lists of lists, that a tensor of kNumbersType stands for.
Value value_of_numbers(const at::Tensor& numbers);

}  // namespace torchcairn
