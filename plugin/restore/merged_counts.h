// Computes the tensors that stand for all ranks' counts of a metric.
#pragma once

#include "graph/ranks.h"
#include "restore/source.h"

namespace torchcairn {

// Carries out a request for the merged tensor, whose sources are tensors of `source`.
void read_merged(Source& source, const CommonGraph::Merged& merged, const ReadRequest& request,
                 const IoOptions& options);

}  // namespace torchcairn
