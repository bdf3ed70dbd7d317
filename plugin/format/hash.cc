#include "format/hash.h"

#include <algorithm>

namespace torchcairn {
namespace {

char* grow(std::string& table) {
  table.resize(table.size() + kHashSize);
  return &table[table.size() - kHashSize];
}

}  // namespace

const HashKernel& hash_kernel() {
#ifdef __x86_64__
  static const HashKernel& best = __builtin_cpu_supports("avx512f") ? kAvx512HashKernel
                                  : __builtin_cpu_supports("avx2")  ? kAvx2HashKernel
                                                                    : kBaselineHashKernel;
  return best;
#else
  return kBaselineHashKernel;
#endif
}

std::string hash_of(std::string_view data) {
  std::string hash;
  hash_kernel().hash(data.data(), data.size(), grow(hash));
  return hash;
}

void ChunkHasher::update(Bytes data) {
  while (!data.empty() && left_ > 0) {
    const uint64_t chunk = std::min(left_, chunk_size_);
    size_t taken = chunk;
    if (left_in_chunk_ == 0 && data.size() >= chunk) {
      hash_kernel().hash(data.data(), chunk, grow(table_));
    } else {
      if (left_in_chunk_ == 0) {
        hash_kernel().reset(state_.data());
        left_in_chunk_ = chunk;
      }
      taken = std::min<uint64_t>(data.size(), left_in_chunk_);
      hash_kernel().update(state_.data(), data.data(), taken);
      left_in_chunk_ -= taken;
      if (left_in_chunk_ == 0) hash_kernel().digest(state_.data(), grow(table_));
    }
    left_ -= taken;
    data = data.subspan(taken);
  }
}

}  // namespace torchcairn
