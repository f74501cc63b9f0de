#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

#include <keel/io/detail/file/json_node.hpp>

// Every key that DeepSpeed configs are known to have, and what keel does with it.
namespace keel::detail::deepspeed {

enum class Use : std::uint8_t {
  section,    ///< An object of further keys.
  shorthand,  ///< The same, or the value of its main key alone.
  read,
  inert,
  warned,  ///< If it is in force, for the user may expect it to change the run.
  refused  ///< If it is in force, for it changes the mathematics.
};

struct KeyGroup {
  std::string_view section;
  Use use;
  std::string_view names;  ///< With spaces between them.
  /// Why such a key has no effect, where it has none; or what a warned or refused one asks for.
  std::string_view reason = "the other settings leave it unused";
  bool (*in_force)(JsonNode const&) = nullptr;
  std::string_view optimizer = {};  ///< The one type that has these keys. The first match counts.
};

/// A block is on if its `enabled` is, or with none of its own, if one further in is.
inline bool is_on(JsonNode const& node) {
  if (node.kind != JsonNode::Kind::object) {
    return node.kind != JsonNode::Kind::null && node.word() != "auto" && node.flag() != false;
  }
  if (JsonNode const* const enabled = node.member("enabled")) return is_on(*enabled);
  return std::ranges::any_of(node.members, [](JsonNode const& member) {
    return member.kind == JsonNode::Kind::object && is_on(member);
  });
}

inline bool is_off(JsonNode const& node) { return node.flag() == false; }
inline bool is_not_zero(JsonNode const& node) { return node.number().value_or(0) != 0; }
inline bool is_not_five(JsonNode const& node) { return node.number().value_or(5) != 5; }
inline bool is_above_one(JsonNode const& node) { return node.number().value_or(1) > 1; }
inline bool is_resumed(JsonNode const& node) { return node.number().value_or(-1) != -1; }

/// For a block that has no switch.
inline bool is_present(JsonNode const& node) {
  JsonNode const* const mode = node.member("mode");
  return !node.members.empty() && (mode == nullptr || mode->word() != "dense");
}

/// For a block that is on unless its `enabled` says otherwise.
inline bool is_not_disabled(JsonNode const& node) {
  if (node.kind != JsonNode::Kind::object) return is_above_one(node) || node.word() == "true";
  return node.member("enabled") != nullptr ? is_on(node) : is_present(node);
}

inline constexpr std::string_view in_program = "that is up to the model or the program";
inline constexpr std::string_view no_logs = "keel neither logs nor profiles";
inline constexpr std::string_view in_fp32 = "keel sums gradients in fp32";
inline constexpr std::string_view own_tuning = "it tunes DeepSpeed's own implementation";
inline constexpr std::string_view narrow_state = "16-bit master weights or optimizer state";
inline constexpr std::string_view split_model = "a model that is split over ranks";
inline constexpr std::string_view on_device = "keel keeps the 16-bit weights on the device";

inline constexpr KeyGroup known_keys[] = {
    {"", Use::read,
     "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps "
     "gradient_clipping allgather_size dataloader_drop_last gradient_allreduce_op"},
    {"", Use::section, "optimizer scheduler tensor_parallel pipeline"},
    {"", Use::shorthand, "fp16 bf16 bfloat16 zero_optimization"},
    {"", Use::inert,
     "steps_per_print wall_clock_breakdown memory_breakdown dump_state tensorboard wandb comet "
     "csv_monitor comms_logger flops_profiler timers log_level",
     no_logs},
    {"", Use::inert,
     "activation_checkpointing checkpoint compile hybrid_engine autotuning nebula eigenvalue "
     "vocabulary_size graph_harvesting use_data_before_expert_parallelism "
     "managed_gradient_accumulation datastates",
     in_program},
    {"", Use::inert,
     "prescale_gradients gradient_predivide_factor communication_data_type fp32_allreduce "
     "seq_parallel_communication_data_type seq_parallel_comm_data_type data_types",
     in_fp32},
    {"", Use::inert,
     "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer sparse_gradients "
     "disable_allgather aio disable_python_gc",
     own_tuning},
    {"", Use::warned, "fp8",
     "a precision that keel does not have, so the fp16 and bf16 keys decide it, and it is fp32 "
     "with neither",
     is_not_disabled},
    {"", Use::warned, "max_grad_norm",
     "clipping, but DeepSpeed and keel read that from gradient_clipping", is_not_zero},
    {"", Use::refused, "expert_parallel", split_model, is_not_disabled},
    {"", Use::refused, "weight_quantization", "compressed weights", is_not_disabled},
    {"", Use::refused, "amp torch_autocast", "automatic casts", is_on},
    {"", Use::refused, "compression_training quantize_training", "compressed weights", is_on},
    {"", Use::refused, "progressive_layer_drop", "dropped layers", is_on},
    {"", Use::refused, "curriculum_learning data_efficiency", "a curriculum", is_on},
    {"", Use::refused, "elasticity", "a batch size of DeepSpeed's choice", is_on},
    {"", Use::refused, "sparse_attention", "sparse attention", is_present},
    {"", Use::refused, "sequence_parallel_size", split_model, is_above_one},

    {"tensor_parallel", Use::refused, "autotp_size tp_size", split_model, is_above_one},
    {"tensor_parallel", Use::inert, "enabled tp tp_overlap_comm tp_grain_size", in_program},
    {"pipeline", Use::refused, "stages", split_model, is_above_one},
    {"pipeline", Use::inert,
     "partition seed_layers activation_checkpoint_interval pipe_partitioned grad_partitioned "
     "use_reentrant",
     in_program},

    {"fp16", Use::read, "enabled"},
    {"fp16", Use::read, "loss_scale", "the precision is not fp16"},
    {"fp16", Use::read, "initial_scale_power loss_scale_window min_loss_scale",
     "the loss scale is not dynamic"},
    {"fp16", Use::read, "hysteresis consecutive_hysteresis",
     "it serves only a dynamic loss scale under ZeRO"},
    {"fp16", Use::inert, "auto_cast opt_level fp16_opt_level", in_program},
    {"fp16", Use::refused, "fp16_master_weights_and_grads", narrow_state, is_on},

    {"bf16", Use::read, "enabled"},
    {"bf16", Use::inert,
     "loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale",
     "bf16 has no loss scale"},
    {"bf16", Use::inert, "check_grad_overflow", "keel always checks"},
    {"bf16", Use::inert, "immediate_grad_update auto_cast", own_tuning},
    {"bf16", Use::refused, "bf16_master_weights_and_grads bf16_optimizer_states", narrow_state,
     is_on},

    {"optimizer", Use::read, "type"},
    {"optimizer", Use::section, "params"},
    {"optimizer", Use::inert, "legacy_fusion", own_tuning},
    {"optimizer.params", Use::read,
     "lr betas eps weight_decay momentum nesterov adam_w_mode torch_adam max_grad_norm"},
    {.section = "optimizer.params",
     .use = Use::read,
     .names = "bias_correction eps_inside_sqrt max_coeff min_coeff",
     .optimizer = "Lamb"},
    {.section = "optimizer.params",
     .use = Use::read,
     .names = "muon_lr adam_lr ns_method",
     .optimizer = "Muon"},
    {"optimizer.params", Use::warned, "ns_steps",
     "another number of iterations, but DeepSpeed and keel take 5", is_not_five, "Muon"},
    {"optimizer.params", Use::refused, "per_head_muon", "Muon on each attention head", is_on,
     "Muon"},
    {"optimizer.params", Use::inert, "fused foreach capturable differentiable set_grad_none",
     own_tuning},
    {"optimizer.params", Use::refused, "amsgrad maximize", "another update rule", is_on},
    {"optimizer.params", Use::refused, "dampening", "another update rule", is_not_zero},
    {"optimizer.params", Use::refused, "bias_correction", "Adam with no bias correction", is_off},
    {"optimizer.params", Use::refused, "fp32_optimizer_states", narrow_state, is_off},

    {"scheduler", Use::read, "type"},
    {"scheduler", Use::section, "params"},
    {"scheduler.params", Use::read,
     "warmup_min_lr warmup_max_lr warmup_num_steps warmup_type total_num_steps warmup_min_ratio "
     "cos_min_ratio",
     "this type of scheduler does not use it"},
    {"scheduler.params", Use::refused, "last_batch_iteration", "a schedule that starts part way",
     is_resumed},

    {"zero_optimization", Use::read, "stage cpu_offload"},
    {"zero_optimization", Use::read, "reduce_bucket_size allgather_bucket_size",
     "keel has one bucket size"},
    {"zero_optimization", Use::section, "offload_optimizer"},
    {"zero_optimization", Use::inert, "offload_param cpu_offload_param cpu_offload_params",
     on_device},
    {"zero_optimization", Use::inert,
     "overlap_comm contiguous_gradients reduce_scatter allgather_partitions round_robin_gradients "
     "use_multi_rank_bucket_allreduce sub_group_size cpu_offload_use_pin_memory legacy_stage1 "
     "ignore_unused_parameters load_from_fp32_weights elastic_checkpoint memory_efficient_linear "
     "zero_hpz_partition_size mics_shard_size mics_hierarchical_params_gather leaf_module "
     "override_module_apply pipeline_loading_checkpoint log_trace_cache_warnings "
     "compute_grad_norm retain_gpu_grad_partition_until_step parameter_alignment reflow "
     "enable_sanity_checks stage3_allgather_sequential save_muon_momentum_buffer_in_memory "
     "prefetch_bucket_size stage3_prefetch_bucket_size max_live_parameters "
     "stage3_max_live_parameters max_reuse_distance stage3_max_reuse_distance "
     "param_persistence_threshold stage3_param_persistence_threshold "
     "stage3_model_persistence_threshold stage3_module_granularity_threshold "
     "stage3_use_all_reduce_for_fetch_params gather_16bit_weights_on_model_save "
     "stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save",
     own_tuning},
    {"zero_optimization", Use::refused,
     "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients",
     "quantised communication", is_on},
    {"zero_optimization", Use::refused, "zenflow", "delayed updates", is_present},

    {"zero_optimization.offload_optimizer", Use::read, "device"},
    {"zero_optimization.offload_optimizer", Use::inert,
     "pin_memory nvme_path buffer_count buffer_size fast_init pipeline pipeline_read "
     "pipeline_write ratio",
     own_tuning},
};

}  // namespace keel::detail::deepspeed
