#include "private/restoration.h"

#include "base/text.h"
#include "graph/keyed.h"
#include "private/task.h"
#include "private/wire.h"
#include "restore/restore_outcome.h"

namespace torchcairn::ops {
namespace {

struct Outcome : torch::CustomClassHolder, RestoreOutcome {
  using RestoreOutcome::RestoreOutcome;
};
using OutcomeSelf = const Pointer<Outcome>&;

// The fields of Results in _state/restoration.py. Only the tensors that they refer to go back.
c10::IValue to_results(Restored& restored, const DescribedState& live) {
  std::vector<at::Tensor> tensors;
  Ints destinations;
  Ints live_positions;
  c10::List<bool> had_layouts;
  Ints sources;
  Strings stored_dtypes;
  std::unordered_map<TensorId, TensorId> returned;
  const auto to_reference = [&](const Value::List& key) -> Value {
    if (key[0].is_none()) return {};
    const TensorId tensor = live.live.graph.vertices.at(key[0].as_int()).tensor;
    return tensor == kNoId ? key[0] : Value(-live.positions.at(tensor) - 1);
  };
  for (Vertex& vertex : restored.results.vertices) {
    if (is_keyed(vertex)) replace_tensor_keys(vertex, to_reference);
    if (vertex.tensor == kNoId) continue;
    const auto [known, is_new] = returned.try_emplace(vertex.tensor, returned.size());
    if (is_new) {
      const TensorRead& read = restored.reads[vertex.tensor];
      tensors.push_back(tensor_of(*restored.arrays[vertex.tensor]));
      destinations.push_back(static_cast<int64_t>(read.destination));
      live_positions.push_back(read.live == kNoId ? -1 : live.positions.at(read.live));
      const TensorSpec& spec = restored.source->graph().tensors[read.saved];
      had_layouts.push_back(!spec.layout.empty());
      sources.push_back(read.saved);
      stored_dtypes.emplace_back(dtype_name(spec.stored_dtype));
    }
    vertex.tensor = known->second;
  }
  std::vector<VertexId> results;
  Ints receivers;
  Value::List keys;
  for (const Delivery& delivery : restored.deliveries) {
    results.push_back(delivery.result);
    receivers.push_back(delivery.live);
    keys.emplace_back(delivery.key);
  }
  c10::impl::GenericDict fields(c10::StringType::get(), c10::AnyType::get());
  fields.insert("columns", to_columns(restored.results, results));
  fields.insert("receivers", receivers);
  fields.insert("keys", to_wire(Value::list(std::move(keys))));
  fields.insert("tensors", tensors);
  fields.insert("destinations", destinations);
  fields.insert("live_positions", live_positions);
  fields.insert("had_layouts", had_layouts);
  fields.insert("sources", sources);
  fields.insert("stored_dtypes", stored_dtypes);
  return fields;
}

Pointer<CallTask> attach(OutcomeSelf self, const Pointer<StateDescription>& description,
                         const std::string& key) {
  return task([=, live = description->state()] {
    Maybe<Restored> restored = self->attach(key, live->get());
    return restored ? to_results(*restored, *live) : c10::IValue();
  });
}

bool admit(OutcomeSelf self, const std::string& key, const std::string& saved_dtype,
           const std::string& stored_dtype, const Ints& saved_shape, const std::string& live_dtype,
           const Ints& live_shape, bool is_overlapping, bool differs_from_tie) {
  const Maybe<DType> saved = dtype_named(saved_dtype);
  const Maybe<DType> live = dtype_named(live_dtype);
  if (!saved || !live) {
    self->refuse(key, formatted("saved {}, live {}", saved_dtype, live_dtype));
    return false;
  }
  return self->admit(key, {*saved, dtype_named(stored_dtype).value_or(*saved), saved_shape},
                     {*live, *live, live_shape, {}, {.overlapping = is_overlapping}},
                     differs_from_tie);
}

Pointer<CallTask> finish_restore(OutcomeSelf self, const Maybe<std::string>& error) {
  return task([=] { self->finish(error ? to_exception(*error) : nullptr); });
}

// Each lambda type that is registered costs seconds to compile, so these methods share one.
auto plain(std::function<Value(const Status&)> look) {
  return [look = std::move(look)](OutcomeSelf self) { return to_wire(self->with_status(look)); };
}

auto keys(std::vector<std::string> Status::* list) {
  return plain([list](const Status& status) { return Value::list_of(status.*list); });
}

auto assertion(const Status& (Status::*check)() const) {
  return [check](OutcomeSelf self) {
    self->with_status([&](const Status& status) { (status.*check)(); });
  };
}

}  // namespace

c10::IValue to_restoration(Restored restored, const DescribedState& live, RestoreRequest request) {
  const c10::IValue results = to_results(restored, live);
  // Nobody is there to answer for a function later.
  if (restored.keys) request.set_keys(std::move(*restored.keys));
  request.functions = {};
  return c10::ivalue::Tuple::create(
      c10::make_intrusive<Outcome>(std::move(restored.status), std::move(restored.source),
                                   std::move(request)),
      results);
}

void define_restoration(torch::Library& library) {
  library.class_<Outcome>("_RestoreOutcome")
      .def("restored", keys(&Status::restored))
      .def("missing", keys(&Status::missing))
      .def("unused", keys(&Status::unused))
      .def("mismatched", keys(&Status::mismatched))
      .def("pending", keys(&Status::pending))
      .def("cast", keys(&Status::cast))
      .def("reasons", plain([](const Status& status) { return value_of(status.reasons); }))
      .def("table", plain(&Status::to_string))
      .def("is_complete",
           [](OutcomeSelf self) { return self->with_status(std::mem_fn(&Status::is_complete)); })
      .def("assert_consumed", assertion(&Status::assert_consumed))
      .def("assert_existing_objects_matched", assertion(&Status::assert_existing_objects_matched))
      .def("assert_nontrivial_match", assertion(&Status::assert_nontrivial_match))
      .def("admit", admit)
      .def("refuse", [](OutcomeSelf self, const std::string& key,
                        std::string reason) { self->refuse(key, std::move(reason)); })
      .def("note_unmatched", [](OutcomeSelf self, const Strings& missing,
                                const Strings& unused) { self->note_unmatched(missing, unused); })
      .def_static("refusal_text",
                  [](const std::string& key, const std::string& cause) {
                    return to_wire(refusal_text(key, cause));
                  })
      .def("finish", finish_restore)
      .def("attach", attach)
      .def("drop_pending", [](OutcomeSelf self) { self->drop_pending(); });
}

}  // namespace torchcairn::ops
