// The input is a run's run.pb without its hash.
#include <stdexcept>

#include "format/hash.h"
#include "format/sealed.h"
#include "fuzz/harness.h"
#include "run/run_record.h"

namespace torchcairn::fuzz {
namespace {

bool run(std::string_view input) {
  succeeds([&] { decode_run_record(input); });  // As a file that is damaged or cut short.
  RunRecord record;
  try {
    record = decode_run_record(hash_of(input).append(input));
  } catch (const CheckpointError&) {
    return false;
  }
  if (record.nodes) record.nodes->has({157}, "157." + std::string(20, 'a'));
  const std::string bytes = encode_run_record(record);
  if (encode_run_record(decode_run_record(bytes)) != bytes)
    throw std::logic_error("the record reads back");
  return true;
}

std::vector<std::string> seeds() {
  const std::string save_id(20, 'a');
  const NodeLine line{.branch = "0123456789",
                      .ancestors = {"157." + save_id, "2.recovery-3-450." + save_id},
                      .folder = "run-00",
                      .run_path = "/run"};
  const Value released = Value::dict({{"id", line.branch},
                                      {"ancestors", Value::list_of(line.ancestors)},
                                      {"left_behind", Value::list({"200/" + save_id})},
                                      {"sequence", 7},
                                      {"is_persisted", false}});
  return {
      encode_run_record({.superseded = {{"200", {save_id, 9}}}, .nodes = line}).substr(kHashSize),
      seal(released).substr(kHashSize)};
}

}  // namespace

const Target kBranch = {run, seeds};

}  // namespace torchcairn::fuzz
