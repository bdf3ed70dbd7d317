#include "serving/weight_feed.h"

#include "adapters/tensor_array.h"
#include "base/dtype.h"
#include "private/options.h"
#include "private/task.h"
#include "private/wire.h"

namespace torchcairn::ops {
namespace {

struct FedServer : torch::CustomClassHolder, WeightFeed {
  using WeightFeed::WeightFeed;
};
using FeedSelf = const Pointer<FedServer>&;
using Tensors = std::vector<at::Tensor>;

Shape sizes_in(const Value& list) {
  Shape sizes;
  for (const Value& size : list.as_list()) sizes.push_back(size.as_int());
  return sizes;
}

// From rows of [name, origin, shape]. The first ones go to the tensors.
std::vector<WeightBox> weight_boxes_in(const Value& rows, const Tensors& tensors) {
  std::vector<WeightBox> boxes;
  for (const Value& row : rows.as_list()) {
    const Value::List& fields = row.as_list();
    boxes.push_back({fields.at(0).as_string(), {sizes_in(fields.at(1)), sizes_in(fields.at(2))}});
  }
  std::set<std::string> ordered;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (ordered.insert(tensors[i].device().str()).second)
      order_copies_after_caller(tensors[i].device());
    boxes.at(i).array = std::make_shared<TensorArray>(tensors[i]);
    boxes[i].array->mark_written();
  }
  return boxes;
}

Pointer<CallTask> open_feed(const Pointer<RestoreArguments>& arguments,
                            Maybe<double> poll_seconds) {
  return task([=] {
    const RestoreOptions given = arguments->resolve().options;
    FollowOptions options{.poll_seconds = poll_seconds,
                          .exclude = given.exclude,
                          .io = given.io,
                          .group = given.group,
                          .timeout = given.timeout};
    if (!given.select.empty()) options.select = given.select[0];
    return c10::make_intrusive<FedServer>(std::move(options));
  });
}

// `wish` is [rows of [name, dtype, shape], rows of boxes or None, the server's dtype].
Pointer<CallTask> expect_weights(FeedSelf self, const std::string& wish, const Tensors& tensors) {
  const Value parts = from_wire(wish);
  Appetite appetite{.dtype = to_dtype("the server", parts.as_list().at(2).as_string())};
  for (const Value& row : parts.as_list().at(0).as_list()) {
    const Value::List& fields = row.as_list();
    const std::string& name = fields.at(0).as_string();
    appetite.weights.push_back(
        {name, to_dtype(name, fields.at(1).as_string()), sizes_in(fields.at(2))});
  }
  if (const Value& boxes = parts.as_list().at(1); !boxes.is_none())
    appetite.boxes = weight_boxes_in(boxes, tensors);
  return task([=] { self->expect(appetite); });
}

Pointer<CallTask> list_weights(FeedSelf self) {
  return task([=] {
    Value::List rows;
    for (const auto& [name, dtype, shape, is_twin] : self->weights()) {
      rows.push_back(Value::list({name, Value(dtype_name(dtype)).with_type("torch.dtype"),
                                  Value::list_of(shape).with_type("tuple"), is_twin}));
    }
    return to_wire(Value::list(std::move(rows)));
  });
}

}  // namespace

void define_weight_feed(torch::Library& library) {
  library.class_<FedServer>("_WeightFeed")
      .def_static("open_feed", open_feed)
      .def("expect", expect_weights)
      .def("follow",
           [](FeedSelf self, const std::string& path) { return task([=] { self->follow(path); }); })
      .def("prepare",
           [](FeedSelf self, const std::string& path, const std::string& step) {
             return task([=] { self->prepare({path, step}); });
           })
      .def("take_any",
           [](FeedSelf self, const std::string& path, const std::string& step) {
             return task([=] { return self->take_any({path, step}); });
           })
      .def("take",
           [](FeedSelf self, const std::string& path, const std::string& step, bool is_prepared) {
             return task([=] { return self->take({path, step}, is_prepared); });
           })
      .def("weights", list_weights)
      .def("fill",
           [](FeedSelf self, const std::string& rows, const Tensors& tensors) {
             return task(
                 [=, boxes = weight_boxes_in(from_wire(rows), tensors)] { self->fill(boxes); });
           })
      .def("release", [](FeedSelf self) { return task([=] { self->release(); }); })
      .def("close", [](FeedSelf self) { return task([=] { self->close(); }); });
}

}  // namespace torchcairn::ops
