// A rollback within n_rs_seq is refused when the drafts shared a batch with two prompts.
//
// To make the prompts' cells adjacent, llama_memory_recurrent::find_slot moves the cell of the
// sequence with the drafts, and leaves its rs_max behind. The batch is in llama-server's order, and
// llama-server aborts on this refusal with "failed to remove sequence".
//
//   c++ -std=c++17 rollback_refused.cpp -Iinclude -Iggml/include -Lbuild/bin -lllama -lggml -o repro
//   LD_LIBRARY_PATH=build/bin ./repro MODEL.gguf
//
// Needs a recurrent or hybrid model that supports n_rs_seq, such as Qwen3.5 or LFM2.
// Exits with 1 if the fault shows, and with 2 if the calls cannot be made.
#include "llama.h"

#include <cstdio>
#include <cstdlib>
#include <vector>

struct Piece { int seq, start, end; };  // positions [start, end)

static void require(bool ok, const char *what) {
    if (!ok) fprintf(stderr, "%s\n", what), exit(2);
}

static void decode(llama_context *ctx, std::vector<Piece> pieces) {
    llama_batch batch = llama_batch_init(llama_n_batch(ctx), 0, 1);
    for (Piece piece : pieces) {
        for (int pos = piece.start; pos < piece.end; pos++) {
            int i = batch.n_tokens++;
            batch.token[i] = batch.pos[i] = pos;
            batch.n_seq_id[i] = 1;
            batch.seq_id[i][0] = piece.seq;
            batch.logits[i] = i == 0;
        }
    }
    require(llama_decode(ctx, batch) == 0, "llama_decode failed");
    llama_batch_free(batch);
}

// The control has one prompt beside the drafts, not two.
static bool rolls_back(llama_model *model, bool control) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = 1024;
    params.n_seq_max = 4;  // as in llama-server -np 4 --spec-type draft-mtp
    params.kv_unified = false;
    params.n_rs_seq = 3;
    params.n_threads = params.n_threads_batch = 1;
    llama_context *ctx = llama_init_from_model(model, params);
    require(ctx && llama_n_rs_seq(ctx) > 0, "no context that supports n_rs_seq");
    decode(ctx, {{0, 0, 10}});
    decode(ctx, {{2, 0, 10}});
    decode(ctx, {{2, 10, 14}, {0, 10, 30}, {1, 0, control ? 0 : 20}});  // three drafts, then prompts
    const bool done = llama_memory_seq_rm(llama_get_memory(ctx), 2, 11, -1);
    llama_free(ctx);
    return done;
}

int main(int argc, char **argv) {
    require(argc == 2, "usage: repro MODEL.gguf");
    llama_log_set([](ggml_log_level level, const char *text, void *) {
        if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
    }, nullptr);
    ggml_backend_load_all();
    llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    require(model, "no model");
    const bool fault = rolls_back(model, false), control = rolls_back(model, true);
    printf("rollback %s, control %s\n", fault ? "done" : "refused", control ? "done" : "refused");
    return control && !fault;
}
