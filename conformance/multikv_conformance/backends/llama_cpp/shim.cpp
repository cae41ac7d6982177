// What library.py calls. llama.h passes structs by value, and they change from week to week, so
// every call is compiled against the checkout's own header.
#include "llama.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <initializer_list>

static void log_errors(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static ggml_type type_named(const char *name) {
    for (ggml_type type : {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_Q8_0}) {
        if (strcmp(ggml_type_name(type), name) == 0) return type;
    }
    GGML_ABORT("no cache type is named %s", name);
}

extern "C" {

llama_model *shim_load(const char *path) {
    llama_log_set(log_errors, nullptr);
    llama_backend_init();
    llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = 0;
    return llama_model_load_from_file(path, params);
}

void shim_unload(llama_model *model) { llama_model_free(model); }
int shim_n_swa(llama_model *model) { return llama_model_n_swa(model); }
int shim_n_vocab(llama_model *model) { return llama_vocab_n_tokens(llama_model_get_vocab(model)); }
bool shim_has_states(llama_model *model) {
    return llama_model_is_recurrent(model) || llama_model_is_hybrid(model);
}

llama_context *shim_open(llama_model *model, int cells, int sequences, int micro_batch, int batch,
                         bool unified, int rollback_depth, bool swa_full, const char *key_type,
                         const char *value_type, bool flash_attention) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = cells;
    params.n_seq_max = sequences;
    params.n_ubatch = micro_batch;
    params.n_batch = batch;
    params.kv_unified = unified;
    params.n_rs_seq = rollback_depth;
    params.swa_full = swa_full;
    params.type_k = type_named(key_type);
    params.type_v = type_named(value_type);
    params.flash_attn_type =
        flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.n_threads = params.n_threads_batch = 1;
    return llama_init_from_model(model, params);
}

void shim_close(llama_context *context) { llama_free(context); }
int shim_n_ctx(llama_context *context) { return llama_n_ctx(context); }
int shim_n_ctx_seq(llama_context *context) { return llama_n_ctx_seq(context); }
int shim_n_batch(llama_context *context) { return llama_n_batch(context); }
int shim_n_ubatch(llama_context *context) { return llama_n_ubatch(context); }
int shim_n_rs_seq(llama_context *context) { return llama_n_rs_seq(context); }

int shim_decode(llama_context *context, int count, const int *tokens, const int *positions,
                const int *sequences, const int *wanted, float *logits) {
    llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; i++) {
        batch.token[i] = tokens[i];
        batch.pos[i] = positions[i];
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = sequences[i];
        batch.logits[i] = wanted[i];
    }
    const int code = llama_decode(context, batch);
    llama_batch_free(batch);
    const size_t width = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    for (int i = 0; code == 0 && i < count; i++) {
        if (wanted[i]) logits = std::copy_n(llama_get_logits_ith(context, i), width, logits);
    }
    return code;
}

bool shim_seq_rm(llama_context *context, int sequence, int start, int end) {
    return llama_memory_seq_rm(llama_get_memory(context), sequence, start, end);
}
void shim_seq_cp(llama_context *context, int source, int target, int start, int end) {
    llama_memory_seq_cp(llama_get_memory(context), source, target, start, end);
}
void shim_seq_keep(llama_context *context, int sequence) {
    llama_memory_seq_keep(llama_get_memory(context), sequence);
}
void shim_clear(llama_context *context, bool data) {
    llama_memory_clear(llama_get_memory(context), data);
}
int shim_pos_min(llama_context *context, int sequence) {
    return llama_memory_seq_pos_min(llama_get_memory(context), sequence);
}
int shim_pos_max(llama_context *context, int sequence) {
    return llama_memory_seq_pos_max(llama_get_memory(context), sequence);
}

static llama_state_seq_flags flags(bool partial) {
    return partial ? LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY : 0;
}
size_t shim_seq_size(llama_context *context, int sequence, bool partial) {
    return llama_state_seq_get_size_ext(context, sequence, flags(partial));
}
size_t shim_seq_save(llama_context *context, uint8_t *data, size_t size, int sequence, bool partial) {
    return llama_state_seq_get_data_ext(context, data, size, sequence, flags(partial));
}
size_t shim_seq_restore(llama_context *context, const uint8_t *data, size_t size, int sequence,
                        bool partial) {
    return llama_state_seq_set_data_ext(context, data, size, sequence, flags(partial));
}
size_t shim_size(llama_context *context) { return llama_state_get_size(context); }
size_t shim_save(llama_context *context, uint8_t *data, size_t size) {
    return llama_state_get_data(context, data, size);
}
size_t shim_restore(llama_context *context, const uint8_t *data, size_t size) {
    return llama_state_set_data(context, data, size);
}

}
