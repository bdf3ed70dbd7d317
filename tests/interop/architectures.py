"""Tiny models of transformers' architectures, made from their default configurations."""

import torch
import transformers

_SIZES = {
    32: "hidden_size d_model n_embd embed_dim embedding_size dim projection_dim out_hidden_size "
    "word_embed_proj_dim pooler_hidden_size output_dim vision_output_dim",
    24: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim hidden_dim n_inner "
    "intermediate_size_mlp shared_expert_intermediate_size shared_intermediate_size "
    "ffn_hidden_size",
    8: "head_dim d_kv moe_intermediate_size kv_lora_rank q_lora_rank qk_rope_head_dim v_head_dim "
    "qk_nope_head_dim rotary_dim linear_key_head_dim linear_value_head_dim state_size",
    4: "num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads "
    "decoder_attention_heads linear_num_key_heads linear_num_value_heads",
    12: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_experts_per_tok",
    1: "first_k_dense_replace n_group topk_group",
    50: "vocab_size",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}


def _shrunk(fields):
    small = {}
    for name, value in fields.items():
        if isinstance(value, dict) and name.endswith("_config"):
            small[name] = _shrunk(value)
        elif name in _SMALL and type(value) is int:
            small[name] = _SMALL[name]
        elif name.endswith("layer_types") and value:
            small[name] = [value[0], value[-1]]
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            small[name] = 1
        else:
            small[name] = value
    return small


def tiny(class_name, seed=0):
    """No two tensors are alike, and none is as it would be initialised."""
    kind = getattr(transformers, class_name)
    model = kind(kind.config_class.from_dict(_shrunk(kind.config_class().to_dict())))
    torch.manual_seed(seed)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_()
    return model
