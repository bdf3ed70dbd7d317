// LibTorch's archives as States. Tensors are shared, and never pass through a zip file.
#pragma once

#include <torch/serialize/input-archive.h>
#include <torch/serialize/output-archive.h>

#include "adapters/describer.h"

namespace torchcairn {

using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;
using ArchiveEntries = std::vector<std::pair<std::string, c10::IValue>>;

// Whatever `save` throws becomes an UnsupportedError that names `key`.
ArchiveEntries entries_written_by(const std::function<void(OutputArchive&)>& save,
                                  const std::string& key);
// Of an entry that isModule().
ArchiveEntries entries_in(const c10::IValue& nested_archive);

State archive_state(State::Items entries);
bool is_archive(const State& state);
State entry_state(const c10::IValue& entry, const std::string& key);
// The reverse. Throws MismatchError.
void write_entry(OutputArchive& archive, const std::string& name, const State& saved);

InputArchive input_from(const OutputArchive& archive);

Accept accept_archive(std::function<void(InputArchive&)> load);
// Describes an object by all that it has written.
VertexId add_archive(Describer& describer, const ArchiveEntries& entries, const std::string& key,
                     Accept accept);

// Gives a module's or an optimizer's vertex what its subclass has written beyond the base class.
// Readers that have no such subclass do without it.
void add_additions(Describer& describer, VertexId owner, const std::string& key, const State& added,
                   Accept accept);

}  // namespace torchcairn
