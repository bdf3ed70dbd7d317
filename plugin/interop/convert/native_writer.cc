#include <algorithm>

#include "format/names.h"
#include "interop/convert/staging.h"
#include "interop/convert/writer.h"
#include "save/save.h"

namespace torchcairn {
namespace {

// Keeps the source's record, and replaces no save that has come meanwhile.
class CopyCommit final : public StepRecorder {
 public:
  CopyCommit(Location directory, Summary source)
      : directory_(std::move(directory)), source_(std::move(source)) {}

  std::optional<StepRecord> make_record(const std::string& /*save_id*/) override {
    return source_.record;
  }
  void annotate(Summary& summary) override { summary.trimmed = source_.trimmed; }
  void check_replaceable(const std::string& /*save_id*/) override { refuse_to_replace(directory_); }

 private:
  Location directory_;
  Summary source_;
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
    request.options.expose_assets = source.exposes_assets();
    request.target = std::make_shared<SharedDirectory>(
        directory, request.options, std::make_shared<CopyCommit>(directory, summary));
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
