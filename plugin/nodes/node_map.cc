#include "nodes/node_map.h"

#include "base/text.h"

namespace torchcairn {
namespace {

int lowest_rank_in(const Location& roll, int own) {
  int64_t lowest = own;
  for (const std::string& name : roll.fs().names(roll.path()))
    lowest = std::min(lowest, parse_int(name).value_or(own));
  return static_cast<int>(lowest);
}

}  // namespace

// Each rank leaves a file, and looks for those of the others.
NodeMap NodeMap::discover(GroupOperation& operation, const Location& directory) {
  const auto draw = [] { return Value("here." + random_hex(16)); };
  const Location roll = directory / operation.from_first(Round::kMore, draw).as_string();
  operation.all(Round::kMore, [&] {
    make_directories(roll);
    write_file(roll / std::to_string(operation.rank()), "");
  });
  Value::List found;
  const auto firsts = operation.exchange<Value, Value>(
      Round::kMore, {.offer = [&] { return Value(lowest_rank_in(roll, operation.rank())); },
                     .take = [&](int, Value first) { found.push_back(std::move(first)); },
                     .decide = [&] { return Value::list(std::move(found)); }});

  NodeMap map;
  for (const Value& first : firsts.as_list()) {
    const int rank = static_cast<int>(map.nodes_.size());
    if (first.as_int() == rank) map.ranks_.emplace_back();
    map.nodes_.push_back(first.as_int() == rank ? map.count() - 1 : map.nodes_.at(first.as_int()));
    map.ranks_[map.nodes_.back()].push_back(rank);
  }
  operation.all(Round::kMore, [&] {
    if (map.is_first(operation.rank())) remove_tree(roll);
  });
  return map;
}

}  // namespace torchcairn
