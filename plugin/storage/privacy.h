// Keeps copies and replacements from being more readable than their originals. Only the local file
// system has permissions: elsewhere every audience is everyone, and none limits anything.
#pragma once

#include "storage/audience.h"
#include "storage/location.h"

namespace torchcairn {

bool has_permissions(const Location& location);

// By the permissions of this file or directory alone. Everyone if there is none.
Audience audience_of(const Location& location);

// The same place, where files are made for `audience` at most, from their first byte on. The umask
// still applies. All locations that are derived from the result keep the limit.
Location limited_to(Location location, const Audience& audience);

// Makes or narrows a directory that only this user can enter, in a parent that others may share. If
// it is removed, the result makes it private again. Throws StorageError if it is another user's.
Location private_directory(const Location& directory);

}  // namespace torchcairn
