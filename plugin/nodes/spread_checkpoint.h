// A checkpoint on the nodes. On each it is an ordinary checkpoint's directory, with the whole
// manifest and only some of the other files.
#pragma once

#include "nodes/node_files.h"
#include "nodes/node_map.h"
#include "nodes/shipping.h"
#include "restore/library_files.h"
#include "restore/restore.h"
#include "save/save_target.h"

namespace torchcairn {

// The nodes of a job, as one rank knows them.
struct Nodes {
  NodeMap map;
  Location directory;  // This node's.
  std::shared_ptr<Transport> transport;
  IoOptions io;
};

// One rank's side of it. All ranks call the same methods, and a failure is thrown on all. Methods
// that take an operation by reference leave its last round to the caller.
class SpreadCheckpoint {
 public:
  // `nodes` must outlive it.
  SpreadCheckpoint(const Nodes& nodes, const std::string& name)
      : nodes_(nodes), directory_(nodes.directory / name) {}

  // Once each rank has written its files: puts every file on `copies` nodes, and then the manifest
  // on all. Only rank 0 has the manifest. A node that has the same file in the checkpoint
  // `to_reuse`, if that is not empty, is not sent it again.
  void replicate(GroupOperation& operation, const Manifest* manifest, int copies,
                 const std::string& to_reuse);

  // Reads every copy, and drops the damaged ones. Says whether each file has a sound one.
  bool is_sound(GroupOperation& operation) { return survey(operation, CheckDepth::kContents); }
  // After that: copies each file to `target`, and commits it there under that one's own id, in a
  // last round. Says whether the target has more to do.
  bool copy_to(SaveTarget& target, GroupOperation& operation);

  // Each node fetches the files that its ranks need and lack, or have damaged. See
  // restore_from_nodes().
  std::optional<Restored> restore(const std::function<const LiveState&()>& describe,
                                  RestoreRequest request);
  // The same for the files that a library reads.
  std::optional<ShownFiles> show(const FileRequest& request, GroupOperation operation);

 private:
  // Finds out who holds what, and says whether that is all. Only then does it drop damaged copies.
  bool survey(GroupOperation& operation, CheckDepth depth);
  void link_instead(GroupOperation& operation, const Manifest* manifest, const Location& earlier,
                    Shipments& data);
  Manifest manifest_for(SaveTarget& target) const;
  bool share_manifest(GroupOperation& operation);
  Shipments pass_manifest_on(std::vector<bool>& has_it, uint64_t size) const;
  void fetch(GroupOperation& operation, const std::function<ReadPlan()>& needs);
  void fetch_files(GroupOperation& operation, const std::function<std::set<uint32_t>()>& needs);
  // One of the ranks that can read `file`, on the node that has had the least to do.
  int choose_reader(uint32_t file);

  const Nodes& nodes_;
  Location directory_;
  // On rank 0, after a survey.
  std::vector<StoredFile> files_;
  std::vector<std::vector<int>> holders_;  // The nodes, for each file.
  std::map<int, uint64_t> bytes_by_node_;
  std::map<int, size_t> files_by_node_;
};

// Works in a directory of links beside the checkpoint, which therefore neither changes nor can
// be pruned away. Returns nothing, and changes no live state, if some file is on no node. Throws as
// restore_state() does.
std::optional<Restored> restore_from_nodes(const Nodes& nodes, const std::string& name,
                                           const std::function<const LiveState&()>& describe,
                                           const RestoreRequest& request);
std::optional<ShownFiles> show_from_nodes(const Nodes& nodes, const std::string& name,
                                          const FileRequest& request,
                                          const RestoreOptions& options);

}  // namespace torchcairn
