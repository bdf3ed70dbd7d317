#include "base/text.h"
#include "interop/pickle/torch_export.h"
#include "private/description.h"
#include "private/options.h"
#include "private/source.h"
#include "private/task.h"
#include "private/wire.h"

namespace torchcairn::ops {
namespace {

struct PathConversion : torch::CustomClassHolder {
  PathConversion(std::string destination, const Pointer<IoArguments>& io, const std::string& to,
                 const Selecting& select, const Maybe<std::string>& dtype,
                 Maybe<int64_t> shard_size)
      : destination(std::move(destination)),
        options{.select = to_selection(select), .io = io->options} {
    const Maybe<Format> format = format_named(to);
    if (!format) {
      throw InvalidArgumentError(formatted(
          "to: expected 'torchcairn', 'safetensors', 'torch' or 'tf', not {}", quote(to)));
    }
    options.to = *format;
    if (dtype) options.dtype = to_dtype("dtype", *dtype);
    if (shard_size) options.shard_size = to_size("shard_size", *shard_size);
  }

  ConvertOptions resolve() const {
    ConvertOptions resolved = options;
    resolved.make_array = tensor_factory("cpu");
    return resolved;
  }

  std::string destination;
  ConvertOptions options;
  std::unique_ptr<Staging> staging;  // While Python writes a torch.save file.
};

using ConversionSelf = const Pointer<PathConversion>&;

c10::IValue to_tuple(const ConvertReport& report) {
  return c10::ivalue::Tuple::create(
      {static_cast<int64_t>(report.tensor_count), static_cast<int64_t>(report.tensor_bytes),
       to_wire(value_of(report.left_out)), to_wire(value_of(report.tied))});
}

Pointer<CallTask> run(ConversionSelf self, const Pointer<PathSource>& source) {
  return task([=] {
    return to_tuple(convert(*source->latest_opener()(), self->destination, self->resolve()));
  });
}

// The tuple that _native/classes.pyi calls Export.
Pointer<CallTask> start_export(ConversionSelf self, const Pointer<PathSource>& source) {
  return task([=] {
    TorchExport out =
        start_torch_export(*source->latest_opener()(), self->destination, self->resolve());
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

}  // namespace

void define_conversion(torch::Library& library) {
  using torch::arg;
  library.class_<PathConversion>("_Conversion")
      .def(torch::init<std::string, Pointer<IoArguments>, std::string, Selecting,
                       Maybe<std::string>, Maybe<int64_t>>(),
           "",
           {arg("destination"), arg("io"), arg("to"), arg("select"), arg("dtype"),
            arg("shard_size")})
      .def("run", run)
      .def("start_export", start_export)
      .def("finish_export", finish_export);
}

}  // namespace torchcairn::ops
