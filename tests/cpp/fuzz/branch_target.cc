// The input is a run's nodes.pb without its hash.
#include <stdexcept>

#include "format/hash.h"
#include "fuzz/harness.h"
#include "manager/branch_record.h"

namespace torchcairn::fuzz {
namespace {

bool run(std::string_view input) {
  decode_branch_record(input);  // As a file that is damaged or cut short.
  const std::optional<BranchRecord> record = decode_branch_record(hash_of(input).append(input));
  if (!record) return false;
  const std::string bytes = encode_branch_record(*record);
  if (encode_branch_record(decode_branch_record(bytes).value()) != bytes)
    throw std::logic_error("the record reads back");
  return true;
}

std::vector<std::string> seeds() {
  const std::string save_id(20, 'a');
  const BranchRecord record{.id = "0123456789",
                            .ancestors = {{{157}, save_id}, {{2, Recovery{3, 450}}, save_id}},
                            .left_behind = {commit_name({200}, save_id)},
                            .sequence = 7};
  return {encode_branch_record(record).substr(kHashSize)};
}

}  // namespace

const Target kBranch = {run, seeds};

}  // namespace torchcairn::fuzz
