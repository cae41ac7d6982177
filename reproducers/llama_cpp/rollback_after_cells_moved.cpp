// A rollback succeeds with a wrong state when the drafts shared a batch with two prompts.
//
// The prompts run in a second micro-batch. To make their cells adjacent,
// llama_memory_recurrent::find_slot moves the cell of the sequence with the drafts. Its newest state
// moves along, but neither its snapshots nor its rs_max, so seq_rm goes by an earlier sequence's.
// The batches are in llama-server's order.
//
//   c++ -std=c++17 rollback_after_cells_moved.cpp -Iinclude -Iggml/include -Lbuild/bin -lllama -lggml -o repro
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
    params.n_seq_max = 4;  // as in llama-server -np 4 --spec-type draft-mtp
    params.kv_unified = false;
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

// The control has one prompt beside the drafts, not two.
static float run(bool control) {
    llama_context *ctx = new_context();
    llama_memory_t memory = llama_get_memory(ctx);
    require(llama_n_rs_seq(ctx) > 0, "the model does not support n_rs_seq");
    decode(ctx, {{0, 0, 10, 1}});
    decode(ctx, {{2, 0, 10, 0}});
    decode(ctx, {{1, 0, 10, 2}});
    decode(ctx, {{1, 10, 14, 2}});  // an earlier request verifies three drafts, and ends
    llama_memory_seq_rm(memory, 1, -1, -1);
    // A token and three drafts, then the prompts.
    decode(ctx, {{2, 10, 11, 0}, {2, 11, 14, 3}, {0, 10, 30, 1}, {1, 0, control ? 0 : 20, 2}});
    require(llama_memory_seq_rm(memory, 2, 11, -1), "the rollback was refused");
    Logits logits = decode(ctx, {{2, 11, 12, 0}});
    llama_free(ctx);
    return error(logits, 11);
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
