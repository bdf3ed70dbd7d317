// Who may read a checkpoint, and so who may read the save that replaces it.
#pragma once

#include "storage/privacy.h"

namespace torchcairn {

// The users who may read the manifest and all data files. An asset has an audience of its own.
Audience checkpoint_audience(const Location& directory);

// Of what a save into `directory` replaces: its checkpoint, or else any files that it holds.
Audience replaced_audience(const Location& directory);

// `directory`, as any rank writes the files of a save that has begun. Its marker tells the
// audience.
Location directory_of_save(Location directory, std::string_view save_id);

}  // namespace torchcairn
