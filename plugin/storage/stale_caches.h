// On a network mount, "no such file" and a listing may be what was true a minute ago. Elsewhere
// these functions wait for nothing and write nothing.
#pragma once

#include "storage/location.h"

namespace torchcairn {

// Before a writer takes a listing for proof that something is absent. Says whether there was a
// cache to clear.
bool refresh_listing(const Location& directory);

// Throws NotFoundError only once the file's directory agrees that it is missing.
std::unique_ptr<ReadableFile> open_when_visible(const Location& file);

// For a directory that another host may have removed, while this one's cache still has it. Says
// whether that was so.
bool await_forgetting(const Location& directory);

// For a file that another host has seen. It gives up in silence.
void await_visible(const Location& file);

}  // namespace torchcairn
