"""The keys of Eole 0.6 and of OpenNMT-py 2 and 3 that are not turned into settings, and OpenNMT-py's names."""

from seqsmith.compat.flags import Flags, by_name

# Other names of a key, in OpenNMT-py and in the first releases of Eole.
SYNONYMS = {
    "training.model_path": "save_model",
    "training.compute_dtype": "model_dtype",
    "model.hidden_size": "rnn_size",
    "model.encoder.hidden_size": "enc_hid_size enc_rnn_size",
    "model.decoder.hidden_size": "dec_hid_size dec_rnn_size",
    "model.encoder.layers": "enc_layers",
    "model.decoder.layers": "dec_layers",
    "model.heads_kv": "num_kv",
    "model.mlp_activation_fn": "pos_ffn_activation_fn",
}
# Where OpenNMT-py's default is not Eole's.
OPENNMT_DEFAULTS = {
    "model.encoder.encoder_type": "rnn",
    "model.decoder.decoder_type": "rnn",
    "model.hidden_size": 500,
    "model.norm_eps": 1e-6,
    "tensorboard_log_dir": "runs/onmt",
}

# Keys that are accepted in any section and with any value, and why they have no effect here.
NO_EFFECT = {
    "save_data n_sample dump_samples dump_transforms save_config scoring_debug dump_preds": "no samples are written",
    "num_threads vocab_sample_queue_size learn_subwords learn_subwords_size": "they are for build_vocab",
    "bucket_size bucket_size_init bucket_size_increment batch_size_multiple pool_factor": (
        "unpadded batches need no sorting"
    ),
    "with_cross_attn": "the architecture decides",
    "left_pad": "batches have no padding",
    "num_workers prefetch_factor queue_size": "the corpus is tokenised once, and read from a memory map",
    "skip_empty_level": "empty lines are always dropped, and counted",
    "replace_newline_sentinel": "an example is one line",
    "vocab_size_multiple": "a list of tokens is always filled up to a multiple of 8",
    "valid_batch_size": "validation sizes its own batches",
    "use_amp apex_opt_level loss_scale": "16-bit training is always in mixed precision, with its own loss scale",
    "torch_compile self_attn_backend max_generator_batches empty_cache_steps": (
        "the kernels and the use of memory are chosen for the device"
    ),
    "log_file log_file_level verbose gpu_verbose_level tensorboard_log_dir_dated log_attention_entropy "
    "attention_entropy_types attention_entropy_layers attention_entropy_aggregation": "the log is the run's train.log",
    "exp exp_host trackio trackio_project trackio_run_name trackio_space_id trackio_bucket_id trackio_group "
    "trackio_auto_log_cpu trackio_auto_log_gpu trackio_system_log_interval trackio_log_config_artifact": (
        "the curves go to TensorBoard and metrics.jsonl"
    ),
    "scorer_modules wer_normalize comet_model comet_batch_size comet_device comet_compute_dtype metricx_model "
    "metricx_batch_size metricx_device metricx_compute_dtype metricx_replace_newline_sentinel": (
        "the only scores of translations are BLEU and chrF"
    ),
    "save_format eole_version huggingface_model override_opts": "checkpoints have our own format",
    "normalization": "the loss is always a mean over tokens",
    "position_encoding": "position_encoding_type decides, as in Eole",
    "position_encoding_type n_positions max_position_embeddings rotary_theta": "these positions do not use them",
    "rotary_interleave": "both ways of pairing features train an equivalent model",
    "master_ip master_port timeout gpu_backend": "processes on one machine find each other",
    "subword_nbest subword_alpha": "only the keys that begin with src_ or tgt_ are read, as in OpenNMT-py 3",
    "rnn_type input_feed bridge context_gate global_attention global_attention_function coverage_attn "
    "truncated_decoder cnn_kernel_width bridge_extra_node bidir_edges state_dim n_edge_types n_node n_steps "
    "src_ggnn_size aan_useffn adapter_bias projector_activation_fn spatial_merge_size linear_conv_kernel_dim "
    "linear_key_head_dim linear_value_head_dim linear_num_key_heads linear_num_value_heads": (
        "the model is a plain transformer"
    ),
    "adagrad_accumulator_init adafactor_beta2 adafactor_eps adafactor_d": "the optimizer is Adam",
    "lora_rank lora_alpha lora_dropout quant_type w_bit group_size autoround_packing_format autoround_sym "
    "quant_exclude_modules lm_prior_lambda lm_prior_tau estim_loss_lambda estim_loss_lambda_steps estimator_type "
    "score_threshold rl_reward_metric rl_baseline rl_kl_coef rl_reference_model rl_num_rollouts rl_gen_max_length "
    "rl_gen_temperature rl_gen_top_k rl_gen_top_p mtp_lambda mtp_emb_norm moe_transformer_ff num_experts_per_tok "
    "num_shared_experts shared_expert_gate first_k_dense_replace moe_softmax_after moe_renormalize shared_layer_norm "
    "qk_norm_post_rope scaling_factor low_freq_factor high_freq_factor original_max_position_embeddings "
    "rotary_theta_local path_align alignment_layer alignment_heads full_context_alignment copy_attn_type "
    "copy_attn_force reuse_copy_attn copy_loss_by_seqlength feat_merge feat_vec_size feat_vec_exponent "
    "src_feats_defaults embeddings_type src_subword_vocab tgt_subword_vocab": "the feature that they adjust is off",
    # OpenNMT-py has these beside its other keys, and Eole has some in each corpus.
    "src_subword_model tgt_subword_model src_subword_type tgt_subword_type src_subword_nbest tgt_subword_nbest "
    "src_subword_alpha tgt_subword_alpha src_prefix tgt_prefix src_suffix tgt_suffix switchout_temperature "
    "tokendrop_temperature tokenmask_temperature permute_sent_ratio rotate_ratio insert_ratio random_ratio mask_ratio "
    "mask_length poisson_lambda replace_length src_lang tgt_lang penn norm_quote_commas norm_numbers "
    "pre_replace_unicode_punct post_remove_control_chars src_eq_tgt same_char same_word scripts_ok scripts_nok "
    "src_tgt_ratio avg_tok_min avg_tok_max langid doc_length max_context upper_corpus_ratio reversible_tokenization "
    "response_patterns termbase_path src_spacy_language_model tgt_spacy_language_model term_corpus_ratio "
    "term_example_ratio src_term_stoken tgt_term_stoken tgt_term_etoken term_source_delimiter tm_path "
    "fuzzy_corpus_ratio fuzzy_threshold tm_delimiter fuzzy_token fuzzymatch_min_length fuzzymatch_max_length "
    "tags_dictionary_path tags_corpus_ratio max_tags paired_stag paired_etag isolated_tag src_delimiter lang_id": (
        "no transform in use reads them"
    ),
}

# Keys that would change the result in a way that is not supported, each with the value at which it changes nothing.
NEUTRAL: Flags = by_name(
    {
        "path_sco path_txt n_src_feats src_seq_length_trunc tgt_seq_length_trunc": False,
        "single_pass zero_out_prompt_loss gpt2_pretok mapped_tokens src_vocab_threshold tgt_vocab_threshold": False,
        "spacer_annotate joiner_new spacer_new support_prior_joiners no_substitution with_separators": False,
        "case_feature allow_isolated_marks segment_alphabet lang": False,
        "both_embeddings src_embeddings tgt_embeddings pre_word_vecs_enc pre_word_vecs_dec": False,
        "freeze_word_vecs_enc freeze_word_vecs_dec fix_word_vecs_enc fix_word_vecs_dec": False,
        "lora_layers lora_embedding quant_layers lm_prior_model rl_algorithm add_estimator num_mtp_heads": False,
        "lambda_align lambda_coverage copy_attn num_experts parallel_residual multiquery sliding_window": False,
        "normalize embedding_layer_norm token_type_vocab_size position_shift interpolate_mode": False,
        "relative_positions_buckets ffn_layernorm query_norm key_norm value_norm q_gating attn_scaling": False,
        "layer_types global_head_dim global_heads_kv rotary_dim rotary_dim_global partial_rotary_factor": False,
        "scaling_type alpha xdrope_section interleave_local tmax_index multidimensional_rope": False,
        "final_encoder_layer_norm average_every": 1,
        "embedding_type encoder_layer_style": "standard",
        "data_type model_type": "text",
        "generator_function": "softmax",
        "LM_type": "causal",
        "joiner": "￭",
        "decoder_start_token bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "pad_token": "<blank>",
        "default_specials": ["<unk>", "<blank>", "<s>", "</s>"],
    }
)
