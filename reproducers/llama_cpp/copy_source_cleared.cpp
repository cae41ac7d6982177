// On DeepSeek V4, removing a sequence right after llama_memory_seq_cp zeroes what its copy will get.
//
// seq_cp queues the data for the next decode. llama_kv_cache_dsv4::seq_rm calls clear_compressed,
// which zeroes the source's compressed rows and compressor states at once.
//
//   c++ -std=c++17 copy_source_cleared.cpp -Iinclude -Iggml/include -Lbuild/bin -lllama -lggml -o repro
//   LD_LIBRARY_PATH=build/bin ./repro MODEL.gguf
//
// Needs a DeepSeek V4 model.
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

// Sequence 1 is a copy of 0, which is then removed. The control decodes another sequence in between.
static float run(bool control) {
    llama_context *ctx = new_context();
    llama_memory_t memory = llama_get_memory(ctx);
    decode(ctx, {{0, 0, 10, 0}});
    llama_memory_seq_cp(memory, 0, 1, -1, -1);
    if (control) decode(ctx, {{3, 0, 1, 3}});
    llama_memory_seq_rm(memory, 0, -1, -1);
    Logits logits = decode(ctx, {{1, 10, 11, 0}});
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
    float fault = run(false), control = run(true);
    printf("error %.1e, control %.1e\n", fault, control);
    return fault > 10 * control + 1e-3;
}
