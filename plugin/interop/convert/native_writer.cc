#include <algorithm>

#include "checkpoint/save.h"
#include "format/names.h"
#include "interop/convert/staging.h"
#include "interop/convert/writer.h"

namespace torchcairn {
namespace {

class CopiedRecord final : public StepRecorder {
 public:
  explicit CopiedRecord(StepRecord record) : record_(std::move(record)) {}
  StepRecord make_record(const std::string& /*save_id*/) override { return record_; }

 private:
  StepRecord record_;
};

class NativeWriter final : public FormatWriter {
 public:
  explicit NativeWriter(Conversion& conversion) : conversion_(conversion) {}

  void write(const Location& directory) override {
    check_vacant(directory / kManifestName);
    Source& source = conversion_.source();
    const Summary& summary = source.summary();
    SaveRequest request{directory.path(),
                        [&] { return conversion_.state(); },
                        {.metadata = summary.metadata, .io = conversion_.io()}};
    for (const AssetFile& asset : conversion_.assets()) {
      if (!asset.hash.empty()) source.stream_asset(asset, [](std::string_view) {});  // Checks it.
      request.options.assets[asset.name] = {{}, source.asset_file(asset).path(), asset.is_json};
    }
    request.target = std::make_shared<SharedDirectory>(
        directory, request.options,
        summary.record ? std::make_shared<CopiedRecord>(*summary.record) : nullptr);
    const auto is_for_inference = [&](const Conversion::Leaf& leaf) {
      return is_under(leaf.key, *summary.inference);
    };
    if (summary.inference && std::ranges::any_of(conversion_.leaves(), is_for_inference))
      request.options.inference = summary.inference;
    conversion_.start(all_tensors(conversion_));
    save_now(std::move(request));
  }

 private:
  Conversion& conversion_;
};

}  // namespace

std::unique_ptr<FormatWriter> native_writer(Conversion& conversion) {
  return std::make_unique<NativeWriter>(conversion);
}

}  // namespace torchcairn
