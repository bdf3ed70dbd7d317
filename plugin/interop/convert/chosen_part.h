#pragma once

#include "graph/published.h"
#include "interop/assembly.h"
#include "interop/convert/convert.h"

namespace torchcairn {

// What a request takes of a source. Weights for inference get the names and the shapes that their
// library publishes. It reads no tensor.
class ChosenPart {
 public:
  // With `is_for_library`, the weights are those of a library's model even if something wraps it.
  ChosenPart(Source& source, const ConvertRequest& request, bool is_for_library);
  ChosenPart(const ChosenPart&) = delete;
  ChosenPart& operator=(const ChosenPart&) = delete;

  PublishedForms forms;
  Selection selection;
  Graph graph;  // With the ids of the source's tensors, and of those that are assembled.
  std::optional<Assembler> assembler;
  std::map<std::string, std::string> origins;  // The saved key that each published name comes from.
  Omissions left_out;
  std::optional<std::string> lone_key;  // The one key in `select`.
  std::string weights_key;
  // The class of the library's model that the weights are, or else the key of such a model among
  // them. Empty if there is none.
  std::string model_class;
  std::string inner_model;

 private:
  KeyChoice choose_keys(Source& source, const Graph& saved, const ConvertRequest& request,
                        bool is_for_library);
  void name_for_inference();
};

// Gives an export the names and the shapes that the model's own library would have written.
// The key of the library's model at or below `weights`, if all of their tensors are that model's.
std::string model_within(const Graph& saved, const PublishedForms& forms,
                         const std::string& weights);

// `part` has the weights from the key `model` down, and is the assembler's graph. Returns the saved
// key that each new one comes from. Throws UnsupportedError if the save could not record the way.
std::map<std::string, std::string> publish(Graph& part, const std::string& model,
                                           const PublishedForms& forms, Assembler& assembler,
                                           Omissions& left_out);

}  // namespace torchcairn
