// Reading a tensor that every rank needs once, and sending it round.
#pragma once

#include <map>

#include "engine/scratch.h"
#include "graph/graph.h"
#include "group/operation.h"

namespace torchcairn {

struct Replica {
  int reader = 0;
  Array* array = nullptr;  // This rank's.
};

// By saved tensor. Every rank has the same ones.
using Replicas = std::map<TensorId, Replica>;

// Balances the bytes, in the same way on every rank.
void choose_readers(Replicas& replicas, const Graph& saved, int world_size);

// Copies each reader's array to all other ranks, and ends the operation.
void broadcast_arrays(GroupOperation& operation, const Replicas& replicas,
                      const IoOptions& options);

}  // namespace torchcairn
