// After llama_memory_seq_cp between streams, a save reads stale bytes and a restore is overwritten.
//
// Without kv_unified, llama_kv_cache::seq_cp copies the cells' metadata and queues the data in sc_info
// for the next decode. Neither state_write nor state_read runs that queue, and seq_rm does not drop it.
//
//   c++ -std=c++17 queued_copy.cpp -Iinclude -Iggml/include -Lbuild/bin -lllama -lggml -o repro
//   LD_LIBRARY_PATH=build/bin ./repro MODEL.gguf
//
// Needs a model with attention layers.
// Exits with 1 if the fault shows, and with 2 if the calls cannot be made.
#include "llama.h"

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

using Logits = std::vector<float>;
struct Piece { int seq, start, end, text; };  // positions [start, end) of one of several texts
static llama_model *model;

static void require(bool ok, const char *what) {
    if (!ok) fprintf(stderr, "%s\n", what), exit(2);
}

static llama_context *new_context() {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = 1024;
    params.n_seq_max = 4;
    params.kv_unified = false;
    params.type_k = params.type_v = GGML_TYPE_F32;  // only to keep rounding out of the comparison
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.n_threads = params.n_threads_batch = 1;
    llama_context *ctx = llama_init_from_model(model, params);
    require(ctx, "no context");
    return ctx;
}

// One llama_decode. Gives the logits of its first token.
static Logits decode(llama_context *ctx, std::vector<Piece> pieces) {
    llama_batch batch = llama_batch_init(llama_n_batch(ctx), 0, 1);
    for (Piece piece : pieces) {
        for (int pos = piece.start; pos < piece.end; pos++) {
            int i = batch.n_tokens++;
            batch.token[i] = (pos * 37 + piece.text * 101) % 251;
            batch.pos[i] = pos;
            batch.n_seq_id[i] = 1;
            batch.seq_id[i][0] = piece.seq;
            batch.logits[i] = i == 0;
        }
    }
    require(llama_decode(ctx, batch) == 0, "llama_decode failed");
    llama_batch_free(batch);
    float *logits = llama_get_logits_ith(ctx, 0);
    return Logits(logits, logits + llama_vocab_n_tokens(llama_model_get_vocab(model)));
}

// How far logits are from those of text 0 at `pos` in a fresh context.
static float error(const Logits &logits, int pos) {
    llama_context *ctx = new_context();
    decode(ctx, {{0, 0, pos, 0}});
    Logits fresh = decode(ctx, {{0, pos, pos + 1, 0}});
    llama_free(ctx);
    float most = 0;
    for (size_t i = 0; i < fresh.size(); i++) {
        most = std::isnan(logits[i]) ? INFINITY : std::fmax(most, std::fabs(logits[i] - fresh[i]));
    }
    return most;
}

// Sequence 2 is restored to text 0: from a save of a fresh copy, or over a fresh copy of text 1.
// The control decodes a token of another sequence after the copy.
static float run(bool save_the_copy, bool control) {
    llama_context *ctx = new_context();
    llama_memory_t memory = llama_get_memory(ctx);
    decode(ctx, {{0, 0, 10, 0}});
    decode(ctx, {{1, 0, 10, 1}});
    const int saved = save_the_copy ? 1 : 0;
    llama_memory_seq_rm(memory, save_the_copy ? 1 : 2, -1, -1);
    llama_memory_seq_cp(memory, save_the_copy ? 0 : 1, save_the_copy ? 1 : 2, -1, -1);
    if (control) decode(ctx, {{3, 0, 1, 3}});
    std::vector<uint8_t> state(llama_state_seq_get_size(ctx, saved));
    require(llama_state_seq_get_data(ctx, state.data(), state.size(), saved), "the save failed");
    llama_memory_seq_rm(memory, 2, -1, -1);
    require(llama_state_seq_set_data(ctx, state.data(), state.size(), 2), "the restore failed");
    Logits logits = decode(ctx, {{2, 10, 11, 0}});
    llama_free(ctx);
    return error(logits, 10);
}

int main(int argc, char **argv) {
    require(argc == 2, "usage: repro MODEL.gguf");
    llama_log_set([](ggml_log_level level, const char *text, void *) {
        if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
    }, nullptr);
    ggml_backend_load_all();
    model = llama_model_load_from_file(argv[1], llama_model_default_params());
    require(model, "no model");
    bool shows = false;
    for (bool save : {true, false}) {
        float fault = run(save, false), control = run(save, true);
        printf("%s: error %.1e, control %.1e\n", save ? "save" : "restore", fault, control);
        shows |= fault > 10 * control + 1e-3;
    }
    return shows;
}
