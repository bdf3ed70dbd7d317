// Gives an export the names and the shapes that the model's own library would have written.
#pragma once

#include "graph/published.h"
#include "interop/assembly.h"

namespace torchcairn {

// The key of the library's model at or below `weights`, if all of their tensors are that model's.
std::string model_within(const Graph& saved, const PublishedForms& forms,
                         const std::string& weights);

// `part` has the weights from the key `model` down, and is the assembler's graph. Returns the saved
// key that each new one comes from. Throws UnsupportedError if the save could not record the way.
std::map<std::string, std::string> publish(Graph& part, const std::string& model,
                                           const PublishedForms& forms, Assembler& assembler,
                                           Omissions& left_out);

}  // namespace torchcairn
