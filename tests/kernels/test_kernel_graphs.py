"""A captured graph serves a step as the reference does, or refuses it."""

import pytest
import torch
from recording import capture
from twins import REFERENCE, Twins, agree, delta_inputs, kv, latent, moved, state

from multikv_contract import (
    BadInput,
    Chunk,
    Options,
    Pooled,
    Pooling,
    Reading,
    RowPart,
    Unsupported,
)
from multikv_optimized import DecodeGraph, graph

FP8 = (RowPart(dim=24, dtype="float8_e4m3fn", scale_group=8),)


@pytest.fixture
def graphs(triton_backend, monkeypatch):
    """A backend on which `DecodeGraph` captures, even in the interpreter."""
    if triton_backend.device == "cpu":
        warmed = graph._captured
        monkeypatch.setattr(graph, "_captured", lambda *given: capture(warmed(*given), "cpu"))
    return triton_backend


def skip_to(twins, lengths):
    """A step that only the reference runs, to save time."""
    twins.begin(lengths)
    for name, cache in twins.caches.items():
        if cache.kind != "state":
            twins.reference.write(twins.slot(name), twins.new_rows(name))
    twins.memory.copy_(twins.expected_memory)


def test_torch_s_own_graph_outlives_the_longest_request(triton_backend):
    history = (6, 3), "float32"
    twins = Twins(
        triton_backend,
        latent(dtype="bfloat16"),
        latent("parts", dtype="uint8", row_bytes=36, parts=FP8),
        state(history, ((2, 4, 4), "float32"), history),
    )
    plain, parts, recurrent = map(twins.slot, twins.caches)
    filters = torch.randn(6, 4)

    def inputs(tokens):
        shapes = (24,), (4, 24), (4,), (6,)
        some = [torch.randn(tokens, *shape) for shape in shapes]
        return [filters, *some, *delta_inputs(tokens, 2, 4, 4, 1)]

    def work(store, filters, rows, queries, weights, values, *delta):
        store.write(plain, rows)
        store.write(parts, rows)
        selection = store.select(plain, queries, weights, 3)
        return [
            selection.rows,
            store.attend(queries, [Reading(parts), Reading(plain, selection)], 0.2),
            store.taps(recurrent, 0, values),
            store.delta(recurrent, 1, *delta),
            store.convolve(recurrent, 2, values, filters, None, True),
        ]

    def step(lengths, run, padding=0):
        twins.begin(lengths, padding=padding)
        given = inputs(twins.tokens + padding)
        found, expected = run(moved(given, twins.device)), work(twins.reference, *given)
        for one, other in zip(found, expected, strict=True):
            agree(one[: twins.tokens], other[: twins.tokens], 2e-5)
        return given

    def eager(given):
        return work(twins.store, *given)

    def replayed(given):
        for target, source in zip(static, given, strict=True):
            target.copy_(source)
        return replay()

    step({"long": 20, "b": 6}, eager)
    static = moved(step({"long": 1, "b": 1}, eager), twins.device)
    replay = capture(lambda: eager(static), twins.device)
    step({"b": 1, "long": 1}, replayed)
    step({"c": 3}, eager)
    step({"c": 1, "b": 1}, replayed)
    step({"b": 1}, replayed, padding=1)
    step({"long": 1, "c": 1}, replayed)


def test_torch_s_own_graph_serves_as_many_rows_of_other_requests(triton_backend):
    twins = Twins(triton_backend, latent(), latent("compressed", tokens_per_row=2))
    raw, compressed = map(twins.slot, twins.caches)
    rows = torch.randn(2, 24, device=twins.device)

    def work(store, rows):
        store.write(compressed, store.pool(raw, rows, Pooling(2)))
        store.write(raw, rows)

    skip_to(twins, {"a": 10, "b": 9})
    twins.begin({"a": 1, "b": 1})
    work(twins.reference, rows.cpu())
    work(twins.store, rows)
    replay = capture(lambda: work(twins.store, rows), twins.device)
    for _ in range(3):
        twins.begin({"a": 1, "b": 1})
        work(twins.reference, rows.normal_().cpu())
        replay()
        twins.assert_same_bytes()


def _attend(store, slot, tokens):
    return store.attend(torch.ones(tokens, 1, 24), [Reading(slot("latent"))], 1.0)


def _write(store, slot, rows):
    store.write(slot("compressed"), torch.ones(rows, 24))


def _pool(store, slot, rows):
    return store.pool(slot("latent"), torch.ones(rows, 24), Pooling(4))


def _select(store, _, rows):
    return store.select(Pooled(torch.ones(rows, 2), 4), torch.ones(2, 1, 2), torch.ones(2, 1), 1)


@pytest.mark.parametrize(
    ("operation", "size", "before", "stale"),
    [
        pytest.param(_attend, 2, (15, 3), {"a": 1, "b": 1}, id="a wider table"),
        pytest.param(_attend, 2, (9, 3), {"a": 2, "b": 1}, id="more tokens"),
        pytest.param(_attend, 2, (9, 3), {"a": 1}, id="fewer tokens"),
        pytest.param(_write, 0, (2, 1), {"a": 1, "b": 1}, id="a row where there was none"),
        pytest.param(_write, 1, (3, 1), {"a": 1, "b": 1}, id="no row where there was one"),
        pytest.param(_pool, 2, (2, 1), {"a": 1, "b": 1}, id="a run where there was none"),
        pytest.param(_pool, 2, (3, 1), {"a": 4, "b": 1}, id="as many runs of more rows"),
        pytest.param(_select, 3, (8, 6), {"a": 1, "b": 1}, id="more pooled keys"),
        pytest.param(_select, 4, (8, 8), {"c": 1, "d": 1}, id="as many keys in a longer request"),
    ],
)
def test_torch_s_own_graph_stops_on_a_step_that_it_cannot_serve(
    interpreter, operation, size, before, stale
):
    """A GPU would end its context at the assertion, so this is for the interpreter alone."""
    twins = Twins(interpreter, latent(), latent("compressed", tokens_per_row=4))
    skip_to(twins, dict(zip("ab", before, strict=True)) | {"c": 16})
    twins.begin({"a": 1, "b": 1})
    operation(twins.store, twins.slot, size)
    served, held = twins.step, twins.memory.clone()
    replay = capture(lambda: operation(twins.store, twins.slot, size), "cpu")
    twins.begin(stale)
    with pytest.raises(RuntimeError, match=r"stale graph.+ on 2 tokens in 2 chunks"):
        replay()
    assert torch.equal(twins.memory, held)
    twins.begin_step(served)
    replay()


def test_what_a_graph_cannot_hold(interpreter):
    twins = Twins(interpreter, latent())
    twins.begin({"a": 1})
    with pytest.raises(RuntimeError, match="run a step's operations once before capturing"):
        capture(lambda: _attend(twins.store, twins.slot, 1), "cpu")
    with pytest.raises(RuntimeError, match="a graph cannot hold `begin`"):
        capture(lambda: twins.store.begin(twins.step), "cpu")
    with pytest.raises(BadInput, match="run: must not call begin"):
        DecodeGraph(twins.store, lambda _: twins.store.begin(twins.step), requests=1, longest=8)


def test_a_graph_of_drafts_has_an_entry_for_each_row_and_run_that_could_end(graphs):
    """Rows of 2 tokens, pooled by 2 and again by 1, in a window of parts."""
    window = {"keep": "window", "span": 12, "dtype": "uint8", "row_bytes": 36, "parts": FP8}
    twins = Twins(graphs, latent(tokens_per_row=2, block_tokens=4, **window))
    slot, bias = twins.slot("latent"), torch.randn(2, 12)
    static = moved([bias, torch.zeros(2 * 2, 24), torch.zeros(2 * 3, 2, 24)], twins.device)

    def work(store, bias, rows, queries):
        pooled = store.pool(slot, rows, Pooling(2, bias, again=1))
        store.write(slot, rows)
        return pooled, store.attend(queries, [Reading(slot)], 0.2)

    def run(positions):
        return positions, *work(twins.store, *static)

    skip_to(twins, {"a": 25, "b": 2})
    decode = DecodeGraph(twins.store, run, requests=2, tokens=3, longest=40)
    twins.assert_same_bytes()
    for names in "ab", "ba", "c", "ac", "ba":
        twins.begin(dict.fromkeys(names, 3))
        spans = list(zip(twins.step.starts, twins.step.ends, strict=True))
        rows, queries = twins.new_rows("latent"), torch.randn(twins.tokens, 2, 24)
        pooled, attended = work(twins.reference, bias, rows, queries)
        closed = [2 * c + j for c, (a, b) in enumerate(spans) for j in range(b // 2 - a // 2)]
        static[1].fill_(torch.nan)[closed] = rows.to(twins.device)
        static[2].fill_(torch.nan)[: twins.tokens] = queries
        counts = [end // 4 - max(start - 2, 0) // 4 for start, end in spans]
        spread = torch.zeros(2 * 2, 12)
        spread[[2 * c + j for c, count in enumerate(counts) for j in range(count)]] = pooled
        found = decode.replay()
        assert found[0][: len(names)].tolist() == [list(range(*span)) for span in spans]
        agree(found[1], spread, 2e-5)
        agree(found[2][: twins.tokens], attended, 2e-5)
        twins.assert_same_bytes()


@pytest.mark.parametrize(("tokens", "k"), [(1, 2), (5, 5000), (33, 2)])
def test_a_graph_s_launches_are_the_same_on_every_step(interpreter, tokens, k):
    """They are noted and not run, so this covers many caches and every position."""
    from multikv_optimized.kernels.gpu import runtime

    parts = {"dtype": "uint8", "row_bytes": 36, "parts": FP8}
    twins = Twins(
        interpreter,
        latent("all", tokens_per_row=4, **parts),
        latent("window", keep="window", span=9, block_tokens=2, **parts),
        latent("chunk", keep="chunk", span=12, tokens_per_row=2, **parts),
        latent("ring", keep="ring", **parts),
        kv(key_dim=12, head_major=True),
        state(((2, 4, 4), "float32")),
        reference=False,
    )
    store, count, longest, seen = twins.store, 3 * tokens, 70, []

    def run(_):
        for name, cache in list(twins.caches.items())[:-1]:
            slot, width = twins.slot(name), 48 if name == "kv" else 24
            rows = torch.ones(3 * -(-tokens // cache.tokens_per_row), width)
            keys = store.pool(slot, rows, Pooling(3, again=4 if name == "ring" else longest))
            store.write(slot, rows)
            if name != "ring":
                asked = torch.ones(count, 2, 12 if name == "kv" else 24)
                store.select(Pooled(keys, 3 * cache.tokens_per_row), asked, asked[..., 0], k)
                chosen = store.select(slot, torch.ones(count, 2, width), asked[..., 0], k)
                store.attend(asked, [Reading(slot), Reading(slot, chosen)], 1.0)
        store.delta(twins.slot("state"), 0, *delta_inputs(count, 2, 4, 4, 1))

    def note(launch):
        given = {name: getattr(each, "shape", each) for name, each in launch.arguments.items()}
        seen.append((launch.kernel.name, launch.grid, given))

    with runtime.intercepted(note):
        decode = DecodeGraph(store, run, requests=3, tokens=tokens, longest=longest)
        captured = seen.copy()
        twins.begin({"a": longest % tokens or tokens, "b": 1})
        while twins.step.ends[0] < longest:
            twins.begin(dict.fromkeys("abc"[: 1 + twins.step.ends[0] % 3], tokens))
            seen.clear()
            decode.replay()
            assert seen == captured != []


def test_a_graph_refuses_by_name_and_the_step_runs_without_it(triton_backend):
    twins = Twins(triton_backend, kv())
    rows = torch.randn(2, 68, device=twins.device)
    decode = DecodeGraph(
        twins.store, lambda _: twins.store.write(twins.slot("kv"), rows), requests=2, longest=9
    )
    with pytest.raises(BadInput, match="step: none has begun"):
        decode.replay()
    for lengths, refusal in (
        ({"a": 1, "b": 9}, "the graph has tokens=1, and chunk 1 has 9"),
        ({"a": 1, "b": 1}, "the graph has longest=9, and chunk 1 ends at 10"),
        ({"a": 1, "c": 1, "d": 1}, "the graph has requests=2, and the step has 3"),
    ):
        twins.begin(lengths)
        with pytest.raises(Unsupported, match=refusal):
            decode.replay()
        twins.assert_same_bytes()
        twins.fill("kv")
    twins.begin({"d": 1, "a": 1})
    decode.replay()
    twins.reference.write(twins.slot("kv"), rows.cpu())
    twins.assert_same_bytes()


def test_bad_arguments_of_a_graph(triton_backend):
    twins = Twins(triton_backend, latent())
    for field, given in ("requests", 0), ("longest", 2**31), ("tokens", 9), ("longest", 8.0):
        with pytest.raises(BadInput, match=f"{field}: must be a whole number from 1 to"):
            DecodeGraph(twins.store, print, **{"requests": 1, "longest": 8, field: given})
    with pytest.raises(BadInput, match="store: must come from OptimizedBackend"):
        DecodeGraph(twins.reference, print, requests=1, longest=8)


def test_numba_has_no_graphs(numba_backend):
    with pytest.raises(Unsupported, match="a graph needs the path 'cuda'"):
        DecodeGraph(Twins(numba_backend, latent()).store, print, requests=1, longest=8)


# Requests pass 16, 24 and 32 tokens, where tables widen and runs end, and the longest reaches the
# graph's limit. It leaves; a request starts in the graph, and another by a prefill between replays.
PROMPTS, LONGEST = {"long": 30, "b": 13, "c": 22}, 37
DECODE = (
    *["long b c", "c long b"] * 3,
    *("long", "b c", "b new", {"late": 2}),
    *["late new b"] * 3,
)


@pytest.mark.parametrize(
    "name", ["glm-miniature", "qwen-miniature", "deepseek-miniature", "glm-ring", "qwen-ring"]
)
def test_one_capture_serves_a_whole_decode(graphs, name):
    pytest.importorskip("transformers", "5.27")
    from multikv_models.forward import load_model
    from multikv_models.miniatures import MINIATURES, VOCABULARY

    miniature, device = MINIATURES[name], graphs.device
    topology, model, oracle = (
        miniature.topology,
        load_model(miniature, device),
        load_model(miniature),
    )
    options = Options(policy="published", layout="pools", memory_bytes=1 << 20, max_len=48)
    plan = REFERENCE.plan(topology, options)
    allocator = graphs.allocator(plan, options)
    memory = torch.full((options.memory_bytes,), 0xFF, dtype=torch.uint8)
    pool, index = memory.to(device, copy=True), graphs.index(topology, plan)
    store = graphs.store(topology, plan, index, pool)
    its_index = REFERENCE.index(topology, plan)
    reference = REFERENCE.store(topology, plan, its_index, memory)
    tokens = torch.zeros(3, 1, dtype=torch.int64, device=device)
    decode = DecodeGraph(
        store,
        lambda at: model.decode(tokens, at, LONGEST, index, store),
        requests=3,
        longest=LONGEST,
    )
    for request in *PROMPTS, "new", "late":
        allocator.admit(request, [0])

    def begin(lengths):
        texts = {name: torch.randint(VOCABULARY, (n,)).tolist() for name, n in lengths.items()}
        chunks = [Chunk(request, tuple(text)) for request, text in texts.items()]
        step = allocator.step(chunks)
        store.begin(step)
        reference.begin(step)
        return chunks, step, oracle(chunks, step, its_index, reference)

    begin(PROMPTS)
    pool.copy_(memory)
    for line in DECODE:
        if isinstance(line, dict):
            chunks, step, expected = begin(line)
            found = model(chunks, step, index, store)
        else:
            chunks, _, expected = begin(dict.fromkeys(line.split(), 1))
            tokens[: len(chunks)] = torch.tensor([chunk.tokens for chunk in chunks])
            found = decode.replay()[: len(chunks)]
        agree(found, expected, 1e-4)
