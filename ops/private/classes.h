// The classes that the Python package calls. Its _native/classes.pyi has their signatures.
//
// They are no public interface, and no serialized model names them. Methods run without the GIL,
// and nothing here links Python. A method that can block returns a task.
#pragma once

#include <torch/custom_class.h>
#include <torch/library.h>

namespace torchcairn::ops {

template <typename T>
using Pointer = c10::intrusive_ptr<T>;
template <typename T>
using Maybe = std::optional<T>;
using Ints = std::vector<int64_t>;
using Strings = std::vector<std::string>;

// In the order of registration: a class comes before the methods that take or return it.
void define_task(torch::Library& library);
void define_process(torch::Library& library);
void define_key_arguments(torch::Library& library);
void define_description(torch::Library& library);
void define_options(torch::Library& library);
void define_saving(torch::Library& library);
void define_restoration(torch::Library& library);
void define_source(torch::Library& library);
void define_conversion(torch::Library& library);
void define_manager(torch::Library& library);
void define_series(torch::Library& library);
void define_follower(torch::Library& library);
void define_weight_feed(torch::Library& library);

}  // namespace torchcairn::ops
