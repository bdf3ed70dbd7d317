// The parts are a layout or a mesh as text, and a tensor's shape with a byte for each axis.
#include <stdexcept>

#include "fuzz/harness.h"
#include "layout/box.h"
#include "layout/sharding.h"

namespace torchcairn::fuzz {
namespace {

void require(bool holds, const char* property) {
  if (!holds) throw std::logic_error(property);
}

// Each rank's blocks fill its shard, and together they hold each element once for each replica.
void check_shards(const Layout& layout, const Shape& shape) {
  const Mesh& mesh = layout.mesh();
  int64_t replicas = 1;
  for (size_t i = 0; i < mesh.sizes().size(); ++i)
    replicas *= layout.placements()[i].axis ? 1 : mesh.sizes()[i];
  int64_t total = 0;
  for (const int64_t rank : mesh.ranks()) {
    const Sharding sharding = Sharding::of(layout, shape, mesh.coordinate(rank));
    int64_t held = 0;
    for (const Block& block : sharding.blocks) {
      require(lies_within(block.box, shape), "a block lies within the tensor");
      held += volume(block.box.shape);
    }
    require(held == volume(sharding.local_shape), "the blocks fill the shard");
    total += held;
  }
  require(total == replicas * volume(shape), "the shards make a whole");
}

template <typename Parsed>
std::optional<Parsed> parse(const std::string& text) {
  std::optional<Parsed> parsed;
  if (!succeeds([&] { parsed = Parsed::parse(text); })) return std::nullopt;
  require(Parsed::parse(parsed->to_string()) == parsed, "the text reads back");
  return parsed;
}

bool run(std::string_view input) {
  const std::vector<std::string> parts = split_parts(input, 2);
  const std::optional<Mesh> mesh = parse<Mesh>(parts[0]);
  if (mesh && !mesh->names().empty()) mesh->submesh({mesh->names().back()}, mesh->ranks().back());
  const std::optional<Layout> layout = parse<Layout>(parts[0]);
  Shape shape;
  for (const char size : parts[1].substr(0, 3)) shape.push_back(static_cast<uint8_t>(size) % 32);
  if (!layout || layout->mesh().ranks().size() > 64) return mesh || layout;
  return succeeds([&] { check_shards(*layout, shape); });
}

std::vector<std::string> seeds() {
  std::vector<std::string> inputs;
  for (const char* text :
       {"[Shard(0), Replicate] on dp=2,tp=2",
        "[StridedShard(1, 2), Shard(1)] on a=3,b=2@5,4,3,2,1,0", "[Replicate()] on x=1", "tp=2@4,5",
        "m|x=2,y=2|0,1,2,3|0,1,2,3|/job:a/task:0/device:CPU:0",
        "sharding_specs:x,unsharded, mesh:m|x=2|*CPU", "parted:scalar, mesh:empty_mesh",
        "maximal:true, mesh:/job:a/task:0", "empty_layout"}) {
    inputs.push_back(join_parts({text, "\5\7"}));
  }
  return inputs;
}

}  // namespace

const Target kLayout = {run, seeds};

}  // namespace torchcairn::fuzz
