// Whether a live object can take what was saved under its key, and what it then lacks or gains.
#pragma once

#include "match/matching.h"

namespace torchcairn {

// Whether a live entry for which nothing was saved is simply left as it is.
bool may_go_without(const Matching& matching, EntryId id);

// Why the live entry cannot take the saved one, if that is plain from the two alone.
std::optional<std::string> misfit_of_object(const Matching& matching, EntryId id, EntryId saved);

// The class may have been renamed, so another is no mismatch.
void warn_of_another_class(const Matching& matching, EntryId id, EntryId saved);

// An annex is handed all that was saved, so nothing else would notice what it lacks.
void check_attributes(Matching& matching, EntryId id, EntryId saved);

// The value of a tensor's vertex is a dict of the attributes of its subclass.
void match_tensor_attributes(Matching& matching, EntryId id, EntryId saved);

// Hands an open record the saved attributes that it does not have yet.
void match_extras(Matching& matching, EntryId id, EntryId saved);

}  // namespace torchcairn
