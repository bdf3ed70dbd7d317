#pragma once

#include <arrow/type_fwd.h>

namespace torchcairn {

// A pool that gives a large buffer's memory back as soon as it is freed. Arrow's default pool keeps
// it, and malloc cannot fit an aligned buffer into the hole that the last one left: with either, an
// upload takes twice its part size or more. Thread-safe, and never destroyed.
arrow::MemoryPool* page_pool();

}  // namespace torchcairn
