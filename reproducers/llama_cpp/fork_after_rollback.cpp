// llama_memory_seq_cp after a rollback gives the copy the state of the removed tokens.
//
// llama_memory_recurrent::seq_rm only notes in rs_idx[seq] which snapshot the next decode must read.
// llama_memory_recurrent::seq_cp shares the cell, and does not copy rs_idx.
//
//   c++ -std=c++17 fork_after_rollback.cpp -Iinclude -Iggml/include -Lbuild/bin -lllama -lggml -o repro
//   LD_LIBRARY_PATH=build/bin ./repro MODEL.gguf
//
// Needs a recurrent or hybrid model that supports n_rs_seq, such as Qwen3.5 or LFM2.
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
    params.kv_unified = true;
    params.n_rs_seq = 3;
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

// The control decodes one token between the rollback and the copy.
static float run(bool control) {
    llama_context *ctx = new_context();
    llama_memory_t memory = llama_get_memory(ctx);
    require(llama_n_rs_seq(ctx) > 0, "the model does not support n_rs_seq");
    decode(ctx, {{0, 0, 10, 0}});
    decode(ctx, {{0, 10, 11, 0}, {0, 11, 14, 1}});  // a token and three drafts
    require(llama_memory_seq_rm(memory, 0, 11, -1), "the rollback was refused");
    int pos = 11;
    if (control) decode(ctx, {{0, 11, ++pos, 0}});
    llama_memory_seq_cp(memory, 0, 1, -1, -1);
    Logits logits = decode(ctx, {{1, pos, pos + 1, 0}});
    llama_free(ctx);
    return error(logits, pos);
}

int main(int argc, char **argv) {
    require(argc == 2, "usage: repro MODEL.gguf");
    llama_log_set([](ggml_log_level level, const char *text, void *) {
        if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
    }, nullptr);
    ggml_backend_load_all();
    model = llama_model_load_from_file(argv[1], llama_model_default_params());
    require(model, "no model");
    float fault = run(false), control = run(true);
    printf("error %.1e, control %.1e\n", fault, control);
    return fault > 10 * control + 1e-3;
}
