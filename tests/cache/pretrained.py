"""Real weights on the optimized store: `python tests/cache/pretrained.py`.

Greedy tokens must equal transformers' own through chunked prefill, prefix reuse and preemption.
The model comes from the hub or its local cache; without either, the check is skipped.
"""

import sys
import time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS, CHUNK = 64, 12
SYSTEM = (
    "You are a patient teacher. Answer in full sentences, explain each step of your reasoning, "
    "and end with an example that a child could follow."
)
QUESTIONS = (
    "Why is the sky blue during the day and red in the evening?",
    "Write a Python function that returns the first ten prime numbers.",
    "How does a bicycle stay upright while it is moving?",
    "Tell a short story about a lighthouse keeper and a lost whale.",
    "What is the difference between a stack and a queue?",
    "Give a recipe for pancakes that needs no eggs at all.",
    "If a train covers 180 kilometres in two hours, how fast is it going?",
    "Describe how bees turn the nectar of flowers into honey.",
)


def check(model, backend, prompts, new_tokens=NEW_TOKENS):
    """Yields a line for each prompt, and what is wrong with it. The prompts share a prefix."""
    from multikv_models.cache import StoreCache

    def generate(ids, tokens, **options):
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        mask = ids.new_ones(ids.shape)
        return model.generate(ids, attention_mask=mask, do_sample=False, **lengths, **options)

    cache = StoreCache(model, backend, max_len=max(p.shape[1] for p in prompts) + new_tokens)
    passes = []  # the tokens that the model really computed
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: passes.append(inputs[0].shape[1])
    )
    for number, prompt in enumerate(prompts):
        expected = generate(prompt, new_tokens)
        hit = cache.admit(prompt)
        passes.clear()
        half = generate(prompt, new_tokens // 2, cache=cache, prefill_chunk_size=CHUNK)
        prefill = passes[: len(passes) - new_tokens // 2 + 1]
        cache.preempt()
        released = cache.get_seq_length() == 0
        kept = cache.resume()
        passes.clear()
        got = generate(half, new_tokens - new_tokens // 2, cache=cache)
        holds = {
            "the tokens differ from transformers' own": got.equal(expected),
            "the prefill was not chunked": len(prefill) > 1 and max(prefill) <= CHUNK,
            "no prefix was reused": number == 0 or hit > 0,
            "the hit was computed again": sum(prefill) == prompt.shape[1] - hit,
            "the request was not preempted": released and passes[0] == half.shape[1] - kept,
            "the request did not resume on its own blocks": kept > hit,
        }
        line = (
            f"prompt {number}: {hit} of {prompt.shape[1]} tokens reused, {len(prefill)} chunks, "
            f"resumed on {kept} of {half.shape[1] - 1}"
        )
        yield line, [fault for fault, held in holds.items() if not held]


def main():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from multikv_optimized import OptimizedBackend

    started = time.perf_counter()
    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=torch.float32, use_safetensors=True
        )
    except OSError as error:
        print(f"skipped: {MODEL} cannot be loaded: {str(error).splitlines()[0]}")
        return 0
    chats = [
        [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        for question in QUESTIONS
    ]
    prompts = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        for chat in chats
    ]
    backend, failed = OptimizedBackend(), 0
    for line, faults in check(model, backend, [prompt["input_ids"] for prompt in prompts]):
        print(f"{line}: {'; '.join(faults) or 'ok'}", flush=True)
        failed += bool(faults)
    seconds = time.perf_counter() - started
    print(f"{backend.name}: {len(prompts) - failed} passed, {failed} failed in {seconds:.0f} s")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
