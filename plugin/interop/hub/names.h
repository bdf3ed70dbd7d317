// What the names of files mean in the directories of Hugging Face's libraries.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace torchcairn::hub {

// The files that a loader takes the weights from, in the order in which it looks for them.
std::span<const std::string_view> usual_weights();

// Such as "model.safetensors.index.json" and "pytorch_model.bin.index.fp16.json".
bool is_index(std::string_view name);
// Such as "model-00001-of-00002.safetensors".
bool is_shard(std::string_view name);
// One rank's slices, from torch.distributed.checkpoint's HuggingFaceStorageWriter.
bool is_rank_file(std::string_view name);
// A model's weights in any variant or framework, or a shard or an index of them.
bool is_weights(std::string_view name);
// PEFT's files of weights, which may lie beside the weights of their base model.
bool is_adapter(std::string_view name);

// Such as "optimizer" or "rng_state_0": what Trainer and Accelerate call the file of an object.
bool is_state_stem(std::string_view stem);
// A file or folder of those, or another that only a trainer needs.
bool is_for_training(std::string_view name);
// A configuration, a tokenizer, code, further weights, a model card or a licence.
bool is_part_of_model(std::string_view name);
// Such as "2_Dense", a module of sentence-transformers.
bool is_numbered_module(std::string_view name);

}  // namespace torchcairn::hub
