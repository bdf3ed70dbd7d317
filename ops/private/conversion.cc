#include "analysis/average.h"
#include "analysis/diff.h"
#include "base/text.h"
#include "interop/convert/input.h"
#include "interop/convert/torch_export.h"
#include "interop/runs/copy.h"
#include "interop/runs/trim.h"
#include "private/description.h"
#include "private/options.h"
#include "private/source.h"
#include "private/task.h"
#include "private/wire.h"

namespace torchcairn::ops {
namespace {

using Sources = std::vector<Pointer<PathSource>>;

struct PathConversion : torch::CustomClassHolder {
  // With `weights`, even none, it writes the average of its sources.
  PathConversion(std::string destination, const Pointer<IoArguments>& io,
                 const Pointer<KeyArguments>& keys, const std::string& to,
                 const Maybe<std::string>& dtype, Maybe<int64_t> shard_size, bool for_inference,
                 Maybe<std::vector<double>> weights)
      : destination(std::move(destination)),
        options{.keys = KeyArguments::choice_of(keys),
                .for_inference = for_inference,
                .io = io->metered()},
        weights(std::move(weights)) {
    const Maybe<Format> format = format_named(to);
    if (!format) {
      throw InvalidArgumentError(formatted(
          "to: expected 'torchcairn', 'safetensors', 'torch' or 'tf', not {}", quote(to)));
    }
    options.to = *format;
    if (dtype) options.dtype = to_dtype("dtype", *dtype);
    if (shard_size) options.shard_size = to_size("shard_size", *shard_size);
  }

  ConvertRequest resolve() const {
    ConvertRequest resolved = options;
    resolved.make_array = tensor_factory("cpu");
    return resolved;
  }

  // Call it before resolve(), since it narrows the audience.
  std::shared_ptr<Source> open(const Sources& sources) {
    const Use use = options.for_inference ? Use::kWeights : Use::kLooking;
    std::vector<std::shared_ptr<Source>> opened;
    for (const Pointer<PathSource>& source : sources) {
      const Location location = locate({source->address.path, source->address.step, use}).location;
      opened.push_back(open_to_convert(location, find_checkpoint(location, source->wanted), options,
                                       source->opening));
    }
    return weights ? average_source(std::move(opened), *weights, options) : opened.at(0);
  }

  std::string destination;
  ConvertRequest options;
  Maybe<std::vector<double>> weights;
  std::unique_ptr<Staging> staging;  // While Python writes a torch.save file.
};

using ConversionSelf = const Pointer<PathConversion>&;

c10::IValue to_tuple(const ConvertReport& report) {
  return c10::ivalue::Tuple::create(
      {static_cast<int64_t>(report.tensor_count), static_cast<int64_t>(report.tensor_bytes),
       to_wire(value_of(report.left_out)), to_wire(value_of(report.tied))});
}

Pointer<CallTask> run(ConversionSelf self, const Sources& sources) {
  return task([=] {
    const std::shared_ptr<Source> source = self->open(sources);
    return to_tuple(convert(*source, self->destination, self->resolve()));
  });
}

// The tuple that _native/classes.pyi calls Export.
Pointer<CallTask> start_export(ConversionSelf self, const Sources& sources) {
  return task([=] {
    const std::shared_ptr<Source> source = self->open(sources);
    TorchExport out = start_torch_export(*source, self->destination, self->resolve());
    self->staging = std::move(out.staging);
    std::vector<std::tuple<std::string, Ints, int64_t>> tensors;
    for (size_t i = 0; i < out.offsets.size(); ++i) {
      const TensorSpec& spec = out.graph.tensors[i];
      tensors.emplace_back(dtype_name(spec.dtype), spec.shape, out.offsets[i]);
    }
    return c10::ivalue::Tuple::create(
        {to_columns(out.graph), tensors, to_wire(Value::bytes(out.tensor_file)),
         to_wire(Value::bytes(self->staging->file(0).path())), to_tuple(out.report)});
  });
}

Pointer<CallTask> finish_export(ConversionSelf self, bool written) {
  return task([=] {
    const std::unique_ptr<Staging> staging = std::move(self->staging);
    if (staging && written) staging->publish();
  });
}

// A value as [value], and a tensor as [dtype, shape].
Value side_value(const Comparison::Side& side) {
  if (side.vertex == nullptr) return {};
  if (side.spec == nullptr) return Value::list({side.vertex->value});
  return Value::list({Value(dtype_name(side.spec->dtype)).with_type("torch.dtype"),
                      Value::list_of(side.spec->shape).with_type("tuple")});
}

// What _api/comparing.py makes a Diff of.
Value diff_value(const Diff& diff) {
  Value::List keys;
  for (const auto& [key, comparison] : diff.keys) {
    const auto& [a, b, difference] = comparison;
    const bool has_distance = comparison.has_distance();
    keys.push_back(Value::list(
        {change_name(comparison.change()), key, side_value(a), side_value(b),
         difference ? Value(difference->count) : Value(),
         has_distance ? Value(difference->largest) : Value(),
         has_distance ? Value::list_of(comparison.index()).with_type("tuple") : Value()}));
  }
  Value::Items assets;
  for (const auto& [name, change] : diff.assets) assets.emplace_back(name, change_name(change));
  const auto* largest = diff.largest();
  return Value::list({Value::list(std::move(keys)), Value::dict(std::move(assets)), diff.same_count,
                      largest == nullptr ? Value() : Value(largest->first)});
}

Pointer<CallTask> compare_two(const Sources& sources, const Pointer<IoArguments>& io,
                              const Pointer<KeyArguments>& keys, double atol, double rtol) {
  return task([=] {
    const std::shared_ptr<Source> a = sources.at(0)->open();
    a->hold();
    const std::shared_ptr<Source> b = sources.at(1)->open();
    b->hold();
    return to_wire(diff_value(
        diff_sources(*a, *b, KeyArguments::choice_of(keys), {atol, rtol}, io->metered())));
  });
}

Value paths_value(const Strings& paths) {
  return Value::list_of(paths | std::views::transform(Value::bytes));
}

// The fields of Python's CopyReport.
Pointer<CallTask> copy_run(const std::string& source, const std::string& destination,
                           const Strings& steps, const Pointer<IoArguments>& io) {
  return task([=] {
    const CopyReport report = copy_checkpoints(source, destination, {steps, io->metered()});
    return to_wire(Value::list({paths_value(report.copied), paths_value(report.present),
                                paths_value(report.other_files), report.bytes}));
  });
}

// [path, bytes] for each step.
Pointer<CallTask> trim_run(const std::string& path, const Pointer<KeyArguments>& keys,
                           const Strings& steps, bool dry_run, const Pointer<IoArguments>& io) {
  return task([=] {
    Value::List rows;
    for (const auto& [step, bytes] :
         trim(path, {KeyArguments::choice_of(keys), steps, dry_run, io->metered()}))
      rows.push_back(Value::list({Value::bytes(step), bytes}));
    return to_wire(Value::list(std::move(rows)));
  });
}

}  // namespace

void define_conversion(torch::Library& library) {
  using torch::arg;
  library.class_<PathConversion>("_Conversion")
      .def(torch::init<std::string, Pointer<IoArguments>, Pointer<KeyArguments>, std::string,
                       Maybe<std::string>, Maybe<int64_t>, bool, Maybe<std::vector<double>>>(),
           "",
           {arg("destination"), arg("io"), arg("key_arguments"), arg("to"), arg("dtype"),
            arg("shard_size"), arg("for_inference"), arg("weights")})
      .def_static("diff", compare_two)
      .def_static("copy", copy_run)
      .def_static("trim", trim_run)
      .def("run", run)
      .def("start_export", start_export)
      .def("finish_export", finish_export);
}

}  // namespace torchcairn::ops
