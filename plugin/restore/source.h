#pragma once

#include "engine/reader.h"
#include "format/summary.h"
#include "graph/keys.h"
#include "live/live_state.h"
#include "storage/location.h"

namespace torchcairn {

// What to read of a saved graph's tensors. Without arrays, the bytes are checked and dropped.
struct ReadPlan {
  KeyIndex keys;
  std::vector<ReadRequest> requests{};

  static ReadPlan of_everything(const Graph& saved);

  void add(TensorId tensor, std::vector<Block> blocks, Array* array = nullptr) {
    requests.push_back({tensor, keys.key_of(tensor), array, std::move(blocks)});
  }
  void add_whole(const Graph& saved, TensorId tensor);

  // What falls to `rank` when each request goes to the one of `ranks` that has the least so far.
  ReadPlan share_of(const Graph& saved, int rank, int ranks) const;
};

// Reasons, by key. What is not part of the state goes by a name in brackets, such as "[metadata]".
using Omissions = std::map<std::string, std::string>;

// An open checkpoint, of any format. For one thread at a time.
class Source {
 public:
  // Carries out prepared reads. The source and the requests must outlive it.
  using Reading = std::function<void()>;

  virtual ~Source() = default;

  virtual std::string path() const = 0;
  virtual const Summary& summary() const = 0;
  // As one who is none of the saving ranks sees it: see common_graph() in graph/ranks.h.
  virtual const Graph& graph() = 0;
  // With all that each rank had. Its tensors are the first of graph()'s.
  virtual const Graph& graph_by_rank() { return graph(); }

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

  // What is stored at its path, but is neither in the graph nor an asset.
  virtual Omissions omissions() { return {}; }
  // The keys at which the graph has only a stand-in, for something that cannot be read.
  virtual Omissions stand_ins() const { return {}; }
  // Whether torch.load might read some of those, were their classes allowed.
  virtual bool has_unknown_classes() const { return false; }
  // Throws UnsupportedError if any of those is selected.
  void check_readable(const Selection& selection) const;

  // For a reader without live shapes. Throws InvalidArgumentError if the tensors may be larger than
  // the files show.
  virtual void check_shapes_known() const {}

  virtual std::vector<AssetFile> assets() { return {}; }
  // Whether the assets lie at the checkpoint's top too, where a trainer looks for them.
  virtual bool exposes_assets() { return false; }
  // Each takes one of assets(). Damage is noticed at the latest after the last part.
  virtual Location asset_file(const AssetFile& asset);
  virtual void stream_asset(const AssetFile& asset,
                            const std::function<void(std::string_view)>& take);
  std::string read_asset(const AssetFile& asset);

 protected:
  void verify_tensors(const IoOptions& options);
};

using SourceOpener = std::function<std::shared_ptr<Source>()>;

// A source over tensors that are in memory already, or that another library can read.
std::shared_ptr<Source> memory_source(std::string path, LiveState state);

// Tells `options` how many bytes the requests are for.
void announce_reading(const Graph& saved, std::span<const ReadRequest> requests,
                      const IoOptions& options);

// Fills in a summary's counts.
void count_tensors(const Graph& graph, Summary& summary);

// Whether two saved tensors of one shape and dtype hold the same bytes.
bool same_contents(Source& source, TensorId a, TensorId b, const IoOptions& options);

}  // namespace torchcairn
