// Options are aggregates: save(path, state, {.metadata = ..., .group = group}).
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "torchcairn/dtype.h"
#include "torchcairn/group.h"
#include "torchcairn/value.h"

namespace torchcairn {

struct IoOptions {
  // A bound on buffers, beyond the manifest and the tensors that must be created. At least 1 MiB.
  size_t memory_budget = size_t{64} << 20U;
  size_t threads = 0;  // Zero chooses by the cores and the file system.
  // Hears of each further number of bytes read or written, from any thread. It must not call
  // torchcairn.
  std::function<void(uint64_t)> progress{};
  // When a checkpoint is read, hears first how many bytes those will add up to, roughly.
  std::function<void(uint64_t)> expect{};
};

// Seconds to wait for another rank to arrive, or to get further.
constexpr double kDefaultTimeout = 600;

// A side file that is committed and verified with the checkpoint.
struct Asset {
  std::string contents{};
  std::string path{};  // If not empty, the file or directory to copy instead.
  bool is_json = false;
  // The save reads `path` in the background, and then removes it, with its directory if that is
  // empty.
  bool is_handed_over = false;
  bool is_optional = false;  // What has gone from `path` is left out with a warning.
  // Further directories, whose files count unless `path` or a later one here has that name.
  std::vector<Asset> beneath{};

  static Asset bytes(std::string contents) { return {.contents = std::move(contents)}; }
  static Asset json(std::string text) { return {.contents = std::move(text), .is_json = true}; }
  static Asset file(std::string path) { return {.path = std::move(path)}; }
};

struct SaveOptions {
  Value metadata{};
  // Under a group, rank 0's assets count. As a rule they are read before a background save returns.
  std::map<std::string, Asset> assets{};
  // Called on rank 0 with an empty directory, whose files become assets.
  std::function<void(const std::string& directory)> write_assets{};
  // Stores floating-point tensors under these keys in a narrower type. Restoring widens them.
  std::map<std::string, DType> store_as{};
  // The key of the weights for inference. By default the averaged model, or else the only model.
  std::optional<std::string> inference{};
  std::shared_ptr<Group> group{};
  double timeout = kDefaultTimeout;
  bool check_replicas = false;  // Compares the bytes of tensors that several ranks hold.
  // For background saves: copies parameters and optimizer state in the background too. Call
  // wait_for_snapshot() before changing them.
  bool overlap = false;
  IoOptions io{};
  std::vector<std::string> exclude{};  // Keys to leave out, with all below them.

  // For other programs, which look for fixed names at the top of the checkpoint.
  // {"model.safetensors", "model"} stores the tensors under that key as an ordinary safetensors
  // file of that name. Rank 0 writes it, and must hold each tensor whole.
  std::map<std::string, std::string> safetensors{};
  bool expose_assets = false;
  // If set, the directory may hold other files. Those that match one of these shell patterns are
  // removed after the commit.
  std::optional<std::vector<std::string>> take_over{};
};

// Each is asked about the key of each tensor and value, and of what is taken only whole.
using KeyTest = std::function<bool(const std::string& key)>;
using KeyRenamer = std::function<std::string(const std::string& key)>;

// A key in `select`, `exclude` or `rename` may be a pattern, as in {{"layers.*.ff",
// "blocks.*.mlp"}}.
struct RestoreOptions {
  // Fails, before changing anything, unless the checkpoint and the state match completely.
  bool strict = true;
  std::vector<std::string> select{};            // Saved keys to restore, with all below them.
  std::map<std::string, std::string> rename{};  // From saved prefixes to live ones.
  bool cast = false;                            // Converts dtypes that differ.
  std::string device = "cpu";                   // For new tensors that have no live one to follow.
  std::shared_ptr<Group> group{};
  double timeout = kDefaultTimeout;
  bool broadcast = false;  // Under a group, reads what every rank needs once and sends it round.
  IoOptions io{};
  // Keys to leave as they are, named as they were saved. They are neither missing nor unused.
  std::vector<std::string> exclude{};
  // Changes nothing until all has been read and verified. That takes a second copy of the tensors.
  bool atomic = false;
  // Functions in the place of select, exclude and rename.
  KeyTest select_if{};
  KeyTest exclude_if{};
  KeyRenamer rename_with{};
};

struct LoadOptions {
  std::vector<std::string> select{};
  std::string device = "cpu";
  IoOptions io{};
  // As for a restore. load_inference() takes none of these.
  std::map<std::string, std::string> rename{};
  std::vector<std::string> exclude{};
  KeyTest select_if{};
  KeyTest exclude_if{};
  KeyRenamer rename_with{};
};

}  // namespace torchcairn
