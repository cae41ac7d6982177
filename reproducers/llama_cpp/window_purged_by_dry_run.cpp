// A prompt of more than one micro-batch loses part of its sliding window.
//
// llama_kv_cache::prepare tries each micro-batch with apply_ubatch, and then restores the cells that
// it wrote. But apply_ubatch also purges every position older than one that it overwrites, and those
// are not restored. What the second micro-batch purges, the first still had to read.
//
//   c++ -std=c++17 window_purged_by_dry_run.cpp -Iinclude -Iggml/include -Lbuild/bin -lllama -lggml -o repro
//   LD_LIBRARY_PATH=build/bin ./repro MODEL.gguf
//
// Needs a model with a sliding window of 128 tokens or more.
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
    params.n_ctx = params.n_batch = 8 * llama_model_n_swa(model) + 2048;
    params.n_ubatch = 512;  // this and the next three are llama-server's defaults
    params.n_seq_max = 4;
    params.kv_unified = true;
    params.swa_full = false;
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

// The control leaves out the second micro-batch, which cannot matter to the first.
static float run(bool control) {
    const int window = llama_model_n_swa(model), cells = GGML_PAD(4 * window + 512, 256);
    require(window >= 128, "the model has no sliding window of 128 tokens or more");
    const int pos = window + 492;
    llama_context *ctx = new_context();
    decode(ctx, {{0, 0, 559, 0}});
    decode(ctx, {{1, 0, window + 143, 1}});
    decode(ctx, {{0, 559, pos, 0}});                     // now sequence 1 splits sequence 0's window
    decode(ctx, {{2, 0, cells - 2 * window - 546, 2}});  // and the window's cache wraps around
    Logits logits = decode(ctx, {{0, pos, pos + (control ? 512 : 569), 0}});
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
