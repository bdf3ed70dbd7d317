#include <algorithm>

#include "base/limits.h"
#include "base/parallel.h"
#include "base/text.h"
#include "interop/file_source.h"
#include "interop/libtorch/exported.h"
#include "interop/libtorch/libtorch.h"
#include "interop/libtorch/script.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

class LibTorchSource final : public FileSource {
 public:
  explicit LibTorchSource(const Location& file) : FileSource(file), file_(add_file(file)) {
    try {
      const std::shared_ptr<const OpenFile> opened = open(file_);
      records_ = zip::read_directory(*opened->file);
      libtorch::Archive archive(*opened->file, records_);
      take(archive);
      refuse_compressed(*opened->file);
    } catch (const CheckpointError& error) {
      throw_error(error.kind(), formatted("cannot read {}: {}", file.quoted(), error.message()));
    }
    finish_opening(contents_.producer);
  }

  Omissions stand_ins() const override { return contents_.stand_ins; }

  Omissions omissions() override {
    Omissions all = unreadable_;
    all.insert(contents_.asides.begin(), contents_.asides.end());
    return all;
  }

  // A checksum covers a whole record, so each needed record is first read once to check it.
  Reading prepare(std::span<const ReadRequest> requests, const IoOptions& options) override {
    Needed needed;
    for (const ReadRequest& request : requests) {
      const zip::Record* record = contents_.views[request.tensor].record;
      if (record != nullptr && !starts_.contains(record) && elements_in(request) > 0)
        needed.emplace(record, request.key);
    }
    check(needed, options);

    std::vector<ReadRequest> dense;
    std::vector<const ReadRequest*> scattered;
    for (const ReadRequest& request : requests) {
      const libtorch::View& view = contents_.views[request.tensor];
      if (elements_in(request) == 0) continue;
      if (view.record == nullptr || !view.is_dense()) {
        scattered.push_back(&request);
        continue;
      }
      const uint64_t offset = starts_.at(view.record) + view.offset * element_size(view.dtype);
      set_pieces(request.tensor, {{.box = whole(view.shape), .file = file_, .offset = offset}});
      dense.push_back(request);
    }
    return [this, read_dense = FileSource::prepare(dense, options), scattered, options] {
      read_dense();
      read_scattered(scattered, options);
    };
  }

  void verify(const IoOptions& options) override {
    starts_.clear();
    verify_tensors(options);
    Needed rest;
    for (const zip::Record& record : records_) {
      if (!starts_.contains(&record)) rest.emplace(&record, "");
    }
    check(rest, options);
  }

 private:
  // Each with the key of a tensor in it, if any.
  using Needed = std::map<const zip::Record*, std::string_view>;

  static int64_t elements_in(const ReadRequest& request) {
    int64_t count = 0;
    for (const Block& block : request.blocks) count += volume(block.box.shape);
    return count;
  }

  void take(libtorch::Archive& archive) {
    if (archive.has("byteorder") && archive.read("byteorder") != "little")
      throw UnsupportedError("it was written on a big-endian machine");
    const bool is_exported = archive.kind() == libtorch::Archive::Kind::kExported;
    contents_ = is_exported ? libtorch::read_exported(archive) : libtorch::read_script(archive);
    for (const std::string& name : archive.names_after("extra/"))
      contents_.asides[formatted("[extra file {}]", name)] = "it is no part of the state";

    graph_ = std::move(contents_.graph);
    for (const libtorch::View& view : contents_.views) {
      const TensorId tensor = add_tensor(view.dtype, view.shape, {});
      graph_.tensors[tensor].order = memory_order(view.shape, view.strides);
    }
    unreadable_ = std::move(contents_.unreadable);
    check_keys_differ(graph_, walk_keys(graph_));
  }

  void refuse_compressed(const ReadableFile& file) const {
    for (const libtorch::View& view : contents_.views) {
      if (view.record == nullptr || !view.record->is_compressed) continue;
      zip::stream_record(file, *view.record, kMiB);  // Damage may have made it look so.
      throw UnsupportedError(
          "its tensors are compressed, which PyTorch does not do. Unpack it, and pack it again "
          "with `zip -0 -r`");
    }
  }

  void naming_file(std::string_view key, const std::function<void()>& work) const {
    try {
      work();
    } catch (const CorruptionError& error) {
      throw CorruptionError(formatted("{} is damaged{}: {}", quote(path(file_)),
                                      key.empty() ? "" : " at " + quote(key), error.message()));
    }
  }

  void check(const Needed& needed, const IoOptions& options) {
    const std::vector jobs(needed.begin(), needed.end());
    const Workload workload = Workload::plan(options, traits());
    std::vector<uint64_t> starts(jobs.size());
    parallel_for(jobs.size(), workload.threads, [&](size_t job, size_t) {
      const std::shared_ptr<const OpenFile> opened = open(file_);
      naming_file(jobs[job].second, [&] {
        starts[job] = zip::stream_record(*opened->file, *jobs[job].first, workload.window);
      });
    });
    for (size_t job = 0; job < jobs.size(); ++job) starts_[jobs[job].first] = starts[job];
  }

  void read_scattered(const std::vector<const ReadRequest*>& requests, const IoOptions& options) {
    const Workload workload = Workload::plan(options, traits());
    Scratch scratch;
    for (const ReadRequest* request : requests) {
      const libtorch::View& view = contents_.views[request->tensor];
      const auto read = [&](uint64_t offset, MutableBytes out) {
        if (view.record == nullptr) {
          std::ranges::copy(bytes_of(view.literal), out.begin());
          return;
        }
        const std::shared_ptr<const OpenFile> opened = open(file_);
        naming_file(request->key, [&] {
          zip::read_exactly(*opened->file, starts_.at(view.record) + offset, out);
        });
      };
      for (const Block& block : request->blocks) {
        if (request->array != nullptr)
          libtorch::gather(view, read, block, *request->array, scratch, workload.window);
      }
      if (options.progress) options.progress(elements_in(*request) * element_size(view.dtype));
    }
  }

  uint32_t file_;
  std::vector<zip::Record> records_;
  libtorch::Contents contents_;
  std::map<const zip::Record*, uint64_t> starts_;  // Of the records that have passed their check.
};

}  // namespace

std::shared_ptr<Source> open_libtorch(const Location& file) {
  return std::make_shared<LibTorchSource>(file);
}

}  // namespace torchcairn
