// What the targets share.
#pragma once

#include <functional>
#include <map>

#include "fuzz/targets.h"

namespace torchcairn::fuzz {

using Files = std::map<std::string, std::string>;

// An input is several parts with a marker between them, so each can grow without moving the rest.
// There are always at least `fewest`.
std::vector<std::string> split_parts(std::string_view input, size_t fewest);
std::string join_parts(const std::vector<std::string>& parts);

// The files under a directory of tests/data, by their relative names.
Files sample(const std::string& directory);

// Calls `work` with the path of a directory in memory that holds the files.
void with_directory(const Files& files, const std::function<void(const std::string&)>& work);

// False if `work` throws a CheckpointError.
bool succeeds(const std::function<void()>& work);

// Reads a checkpoint in each way that there is, and says whether it verifies.
bool read_in_all_ways(const std::string& path);

}  // namespace torchcairn::fuzz
