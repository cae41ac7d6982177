"""`far-apart` at the store level, and a form for a device, where the gaps take memory too."""

from dataclasses import replace

from multikv_conformance.cases.scenarios import Scenario, chunked_prefill
from multikv_conformance.cases.script import Script, text
from multikv_conformance.cases.topologies import FAR_APART, kv, latent, published, state
from multikv_contract import Batch, Free, StateTensor

# In half the memory, offsets pass 32 bits only in elements of 16 bits, so all have that width.
_NARROW = StateTensor(shape=(8, 3), dtype="bfloat16"), StateTensor(shape=(2, 4, 6), dtype="float16")
HALF_AS_FAR = published(
    str(FAR_APART.name),
    [latent("attn", 0, dim=8, dtype="bfloat16", block_tokens=8, stride_align=2**29)],
    [replace(state(1, block_tokens=8), tensors=_NARROW)],
    [kv("attn", 2, heads=1, key_dim=8, dtype="bfloat16", block_tokens=16)],
)


def _last_blocks_first(script: Script) -> None:
    """While two requests hold the other blocks, each cache of a third gets one of the last."""
    for number, (request, prompt) in enumerate({"p": 9, "q": 7, "r": 8}.items(), 5):
        script.admit(request, text(number), prompt)
    script.reach(p=9, q=7)
    for end in 2, 8:
        script.attempt(Batch((script.chunk("r", end),)))
    script.do(Free("p"), Free("q"), Free("r"))
    chunked_prefill(script)


LAST_BLOCKS_FIRST = Scenario(_last_blocks_first)
