#pragma once

#include "checkpoint/live_state.h"
#include "engine/reader.h"
#include "format/summary.h"

namespace torchcairn {

// An open checkpoint, of any format. For one thread at a time.
class Source {
 public:
  // Carries out prepared reads. The source and the requests must outlive it.
  using Reading = std::function<void()>;

  virtual ~Source() = default;

  virtual std::string path() const = 0;
  virtual const Summary& summary() const = 0;
  virtual const Graph& graph() = 0;

  // Checks all that can be checked without changing a target.
  virtual Reading prepare(std::span<const ReadRequest> requests, const IoOptions& options) = 0;
  void read(std::span<const ReadRequest> requests, const IoOptions& options) {
    prepare(requests, options)();
  }

  // Call before making the arrays for `requests`, which have none yet. Refuses sizes that the files
  // do not bear out, so that no memory is spent on them.
  void check_sizes(std::span<const ReadRequest> requests, const IoOptions& options);

  // Reads and checks every byte.
  virtual void verify(const IoOptions& options) { verify_tensors(options); }

  // Keeps the files open, so that later reads survive a replace or a prune.
  virtual void hold() {}

  virtual std::vector<AssetFile> assets() { return {}; }
  // Takes one of assets().
  virtual std::string read_asset(const AssetFile& asset);

 protected:
  void verify_tensors(const IoOptions& options);
};

using SourceOpener = std::function<std::shared_ptr<Source>()>;

// A source over tensors that are in memory already, or that another library can read.
std::shared_ptr<Source> memory_source(std::string path, LiveState state);

// Fills in a summary's counts.
void count_tensors(const Graph& graph, Summary& summary);

// Whether two saved tensors of one shape and dtype hold the same bytes.
bool same_contents(Source& source, TensorId a, TensorId b, const IoOptions& options);

}  // namespace torchcairn
