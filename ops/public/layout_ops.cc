// The Mesh and Layout classes, and the ops that parse them.
#include <torch/custom_class.h>

#include "base/text.h"
#include "public/library.h"
#include "torchcairn/layout.h"

namespace torchcairn::ops {
namespace {

// Both are pickled as their text.
template <typename Held>
struct Holder : torch::CustomClassHolder {
  using Pointer = c10::intrusive_ptr<Holder>;

  explicit Holder(Held held) : held(std::move(held)) {}

  static Pointer of(Held held) { return c10::make_intrusive<Holder>(std::move(held)); }
  static Pointer parse(const std::string& text) { return of(Held::parse(text)); }

  static torch::class_<Holder> define(torch::Library& library, const std::string& name) {
    const auto to_string = [](const Pointer& self) { return self->held.to_string(); };
    return library.class_<Holder>(name)
        .def("to_string", to_string)
        .def("__str__", to_string)
        .def("__eq__",
             [](const Pointer& self, const Pointer& other) { return self->held == other->held; })
        .def_pickle([](const Pointer& self) { return self->held.to_string(); },
                    [](const std::string& text) { return parse(text); });
  }

  Held held;
};

using MeshPointer = Holder<Mesh>::Pointer;
using LayoutPointer = Holder<Layout>::Pointer;

void define_mesh(torch::Library& library) {
  using torch::arg;
  Holder<Mesh>::define(library, "Mesh")
      .def(torch::init([](Keys names, Shape sizes, const std::optional<Shape>& ranks) {
             return Holder<Mesh>::of({std::move(names), std::move(sizes), ranks.value_or(Shape())});
           }),
           "", {arg("names"), arg("sizes"), arg("ranks") = c10::IValue()})
      .def("names", [](const MeshPointer& self) { return self->held.names(); })
      .def("sizes", [](const MeshPointer& self) { return self->held.sizes(); })
      .def("ranks", [](const MeshPointer& self) { return self->held.ranks(); })
      .def("coordinate",
           [](const MeshPointer& self, int64_t rank) { return self->held.coordinate(rank); }, "",
           {arg("rank")})
      .def("submesh",
           [](const MeshPointer& self, const Keys& names, int64_t rank) {
             return Holder<Mesh>::of(self->held.submesh(names, rank));
           },
           "", {arg("names"), arg("rank")});
}

void define_layout(torch::Library& library) {
  using torch::arg;
  Holder<Layout>::define(library, "Layout")
      .def(torch::init([](const MeshPointer& mesh, const std::vector<std::string>& placements) {
             return Holder<Layout>::parse(
                 formatted("[{}] on {}", join(placements, ", "), mesh->held.to_string()));
           }),
           "", {arg("mesh"), arg("placements")})
      .def("mesh", [](const LayoutPointer& self) { return Holder<Mesh>::of(self->held.mesh()); })
      .def("local_shape",
           [](const LayoutPointer& self, const Shape& shape, const Shape& coordinate) {
             return self->held.local_shape(shape, coordinate);
           },
           "", {arg("shape"), arg("coordinate")})
      .def("boxes",
           [](const LayoutPointer& self, const Shape& shape, const Shape& coordinate) {
             std::vector<std::tuple<Shape, Shape>> boxes;
             for (const Box& box : self->held.boxes(shape, coordinate))
               boxes.emplace_back(box.origin, box.shape);
             return boxes;
           },
           "", {arg("shape"), arg("coordinate")});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchcairn, library) {
  library.set_python_module("torchcairn._upstream.compiler");
  define_mesh(library);
  define_layout(library);
  // Not static methods, because torch.jit.save cannot write a call to one.
  define(library, "parse_mesh(str text) -> __torch__.torch.classes.torchcairn.Mesh",
         Holder<Mesh>::parse);
  define(library, "parse_layout(str text) -> __torch__.torch.classes.torchcairn.Layout",
         Holder<Layout>::parse);
}

}  // namespace torchcairn::ops
