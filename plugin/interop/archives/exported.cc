#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include "base/text.h"
#include "interop/archives/readers.h"
#include "torchcairn/errors.h"

namespace torchcairn::archives {
namespace {

constexpr std::string_view kWeightsFolder = "data/weights/";
constexpr std::string_view kWeightsSuffix = "_weights_config.json";
constexpr std::string_view kResave =
    "Load it with torch.export.load, and save its state_dict with torchcairn";

// By the numbers of torch.export's schema.
std::optional<DType> exported_dtype(int64_t number) {
  static const std::map<int64_t, DType> kTypes = {
      {1, DType::kUInt8},           {2, DType::kInt8},
      {3, DType::kInt16},           {4, DType::kInt32},
      {5, DType::kInt64},           {6, DType::kFloat16},
      {7, DType::kFloat32},         {8, DType::kFloat64},
      {9, DType::kComplex32},       {10, DType::kComplex64},
      {11, DType::kComplex128},     {12, DType::kBool},
      {13, DType::kBFloat16},       {28, DType::kUInt16},
      {29, DType::kFloat8E4M3FN},   {30, DType::kFloat8E5M2},
      {31, DType::kFloat8E4M3FNUZ}, {32, DType::kFloat8E5M2FNUZ},
      {33, DType::kFloat8E8M0FNU},  {34, DType::kUInt32},
      {35, DType::kUInt64}};
  const auto found = kTypes.find(number);
  return found == kTypes.end() ? std::nullopt : std::optional(found->second);
}

int64_t whole_number(const nlohmann::json& number) {
  if (!number.is_number_integer())
    throw CorruptionError("it has a size or a type that is no integer");
  return number.get<int64_t>();
}

Shape exported_sizes(const nlohmann::json& list) {
  Shape sizes;
  for (const nlohmann::json& size : list) sizes.push_back(whole_number(size.at("as_int")));
  return sizes;
}

VertexId add_weight(Contents& contents, const Archive& archive, const nlohmann::json& weight,
                    const std::string& key) {
  constexpr int kStrided = 7;
  if (weight.at("use_pickle").get<bool>())
    return contents.add_stand_in("it is a pickled subclass of Tensor");
  const nlohmann::json& meta = weight.at("tensor_meta");
  const std::optional<DType> dtype = exported_dtype(whole_number(meta.at("dtype")));
  if (!dtype || whole_number(meta.at("layout")) != kStrided)
    return contents.add_stand_in("its dtype or its layout is not supported");
  View view{.record = archive.at(
                formatted("{}{}", kWeightsFolder, weight.at("path_name").get<std::string>())),
            .dtype = *dtype,
            .offset = whole_number(meta.at("storage_offset").at("as_int")),
            .shape = exported_sizes(meta.at("sizes")),
            .strides = exported_sizes(meta.at("strides"))};
  // A fake or a meta tensor, which torch.export.load would fill with zeros.
  if (view.record->size == 0 && std::ranges::count(view.shape, 0) == 0)
    return contents.add_stand_in("it was saved without data");
  return contents.add_view(std::move(view), key);
}

VertexId add_program(Contents& contents, Archive& archive, const std::string& name,
                     const Place& place) {
  if (archive.has(formatted("{}{}.pt", kWeightsFolder, name)))
    throw UnsupportedError(formatted("its weights are stored as before PyTorch 2.9. {}", kResave));
  const VertexId vertex = contents.add_module("");
  const auto weights = nlohmann::json::parse(
      archive.read(formatted("{}{}{}", kWeightsFolder, name, kWeightsSuffix)));
  for (const auto& [entry, weight] : weights.at("config").items()) {
    contents.graph.link(vertex, entry,
                        add_weight(contents, archive, weight, contents.enter(place, entry).key));
  }
  const auto constants = nlohmann::json::parse(
      archive.read(formatted("data/constants/{}_constants_config.json", name)));
  for (const auto& constant : constants.at("config").items()) {
    contents.passed_over[contents.enter(place, constant.key()).key] =
        "it is a constant or a buffer that is not persistent, and so not in the state dict";
  }
  return vertex;
}

std::set<std::string> program_names(const Archive& archive) {
  std::set<std::string> names;
  for (const auto& [folder, suffix] :
       {std::pair(kWeightsFolder, kWeightsSuffix), {"models/", ".json"}}) {
    for (const std::string& name : archive.names_after(folder)) {
      if (name.ends_with(suffix)) names.insert(name.substr(0, name.size() - suffix.size()));
    }
  }
  return names;
}

}  // namespace

void read_exported(Contents& contents, Archive& archive) try {
  if (archive.has("byteorder") && archive.read("byteorder") != "little")
    throw UnsupportedError("it was written on a big-endian machine");
  if (archive.has("serialized_exported_program.json"))
    throw UnsupportedError(formatted("it is from before PyTorch 2.8. {}", kResave));
  if (const std::string version = archive.read("archive_version"); version != "0") {
    throw VersionError(formatted("it is a .pt2 archive of version {}. Upgrade torchcairn",
                                 quote(version.substr(0, 20))));
  }
  const std::set<std::string> names = program_names(archive);
  const bool has_compiled = !archive.names_after("data/aotinductor/").empty();
  if (names.empty()) {
    throw UnsupportedError(
        formatted("it holds {}. Pass the file that torch.export.save writes",
                  has_compiled ? "only what AOTInductor has compiled, whose weights cannot be read"
                               : "no exported program"));
  }

  contents.producer = "torch.export";
  contents.asides["[code]"] = "a checkpoint holds no programs or sample inputs";
  if (has_compiled)
    contents.passed_over["[aotinductor]"] = "the weights of a compiled model cannot be read";
  if (names.size() == 1) {
    add_program(contents, archive, *names.begin(), {});
    return;
  }
  contents.graph.add({.kind = VertexKind::kDict});
  for (const std::string& name : names)
    contents.graph.link(kRoot, name,
                        add_program(contents, archive, name, contents.enter({}, name)));
} catch (const nlohmann::json::exception& error) {
  throw CorruptionError("its list of weights is not valid: " + printable(error.what()));
}

}  // namespace torchcairn::archives
