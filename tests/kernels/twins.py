"""A store under test and the reference's, given the same steps and compared at every call.

In the interpreter every call also runs under the checker.
"""

from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace

import torch

from multikv_contract import (
    Chunk,
    KvCache,
    LatentCache,
    Options,
    Pooled,
    Pooling,
    Reading,
    Selection,
    StateCache,
    StateTensor,
    Topology,
)
from multikv_reference import ReferenceBackend

REFERENCE = ReferenceBackend()
FLOATS = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
PAGE_DTYPES = (*FLOATS, "uint8", "int8")
RAGGED = ({"a": 21, "b": 1}, {"a": 1, "b": 1}, {"c": 7, "a": 37, "b": 2}, {"b": 1, "c": 1, "a": 1})


def kv(name="kv", **given):
    usual = {"layer": 0, "block_tokens": 6, "dtype": "float32", "heads": 2, "key_dim": 17}
    return KvCache(name=name, **usual | given)


def latent(name="latent", **given):
    usual = {"layer": 0, "block_tokens": 8, "dtype": "float32", "dim": 24}
    return LatentCache(name=name, **usual | given)


def state(*tensors, name="state", transposed=False):
    tensors = tuple(StateTensor(shape=s, dtype=d, transposed=transposed) for s, d in tensors)
    return StateCache(name=name, layer=0, block_tokens=8, tensors=tensors)


def numbers(dtype, *shape):
    """Random float32 numbers within the range of a dtype, and not yet rounded to it."""
    if dtype in FLOATS:
        return torch.randn(shape)
    return torch.rand(shape) * 9 - (0 if dtype == "uint8" else 4)


def delta_inputs(tokens, heads, key_dim, value_dim, decays, steepness=0.1):
    keys = torch.nn.functional.normalize(torch.randn(tokens, heads, key_dim), dim=-1)
    log_decay = -steepness * torch.rand(tokens, heads, decays)
    values, beta = torch.randn(tokens, heads, value_dim), torch.rand(tokens, heads)
    return torch.randn_like(keys), keys, values, log_decay, beta


def moved(value, device):
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, Pooled | Pooling | Reading | Selection):
        parts = {part.name: moved(getattr(value, part.name), device) for part in fields(value)}
        return replace(value, **parts)
    return [moved(item, device) for item in value] if isinstance(value, list) else value


def agree(found, expected, tolerance):
    if is_dataclass(expected):
        agree(found.rows, expected.rows, 0)
        agree(found.counts, expected.counts, 0)
    elif expected is not None:
        torch.testing.assert_close(found.cpu(), expected, atol=tolerance, rtol=tolerance)


class Twins:
    """Each cache is a group of its own, and the pool starts full of NaN."""

    def __init__(self, backend, *caches, memory_bytes=1 << 20, reference=True, **options):
        caches = tuple(replace(c, stride_align=max(c.stride_align, 8)) for c in caches)
        groups = options.pop("groups", tuple((cache.name,) for cache in caches))
        self.topology = Topology(name="twins", caches=caches, groups=groups)
        usual = {"policy": "published", "layout": "block", "max_len": 128}
        self.options = Options(memory_bytes=memory_bytes, **usual | options)
        self.plan = REFERENCE.plan(self.topology, self.options)
        self.allocator = REFERENCE.allocator(self.plan, self.options)
        self.caches = {cache.name: cache for cache in caches}
        self.device = backend.device
        self.expected_memory = torch.full((memory_bytes,), 0xFF, dtype=torch.uint8)
        self.memory = self.expected_memory.to(self.device, copy=True)
        self.index = backend.index(self.topology, self.plan)
        self.store = backend.store(self.topology, self.plan, self.index, self.memory)
        index = REFERENCE.index(self.topology, self.plan)
        memory = self.expected_memory
        self.reference = reference and REFERENCE.store(self.topology, self.plan, index, memory)
        self.requests = set()
        self.checker = None
        if backend.path == "interpreter":
            from multikv_optimized.kernels.gpu.checker import Checker

            self.checker = Checker(self.memory)

    @contextmanager
    def checked(self, read, write):
        """In the interpreter, kernels may touch only these (cache, blocks)."""
        if self.checker is None:
            yield
            return
        read, write = ([(self.plan.pages[n], set(b) - {0}) for n, b in x] for x in (read, write))
        self.checker.allow(read=read, write=write)
        with self.checker.watching():
            yield

    def _pages_of(self, operation, arguments):
        """What an operation may read and write: the blocks of its tables, and of its slots."""
        slots = [one.slot for one in arguments[1]] if operation == "attend" else arguments[:1]
        read, write = [], []
        for entry in self.index.entries:
            if entry.slot in slots:
                group = entry.group.value
                size = self.plan.groups[group].block_tokens if entry.payload == "paged" else 1
                if operation != "write":
                    read.append((entry.name, self.step.tables[group].flatten().tolist()))
                if operation in ("write", "taps", "convolve", "delta"):
                    write.append((entry.name, (self.step.slots[group] // size).tolist()))
        return read, write

    def slot(self, name):
        return self.index.resolve(name).slot

    def begin(self, lengths, drafts=0, padding=0):
        for request in sorted(lengths.keys() - self.requests):
            self.allocator.admit(request, [ord(request[0])])
            self.requests.add(request)
        chunks = [Chunk(name, (ord(name[0]),) * count, drafts) for name, count in lengths.items()]
        self.begin_step(replace(self.allocator.step(chunks), padding=padding))

    def begin_step(self, step):
        self.step, self.tokens = step, sum(step.ends) - sum(step.starts)
        if self.reference:
            self.reference.begin(step)
        copies = [(n, c) for c in step.copies for n in self.plan.groups[c.group.value].caches]
        with self.checked(
            [(n, [c.source]) for n, c in copies], [(n, [c.target]) for n, c in copies]
        ):
            self.store.begin(step)

    def steps(self, script=RAGGED):
        for lengths in script:
            self.begin(lengths)
            yield self.tokens

    def new_rows(self, name):
        cache, spans = self.caches[name], zip(self.step.starts, self.step.ends, strict=True)
        count = sum(end // cache.tokens_per_row - at // cache.tokens_per_row for at, end in spans)
        width = (
            cache.dim if cache.kind == "latent" else cache.heads * (cache.key_dim + cache.value_dim)
        )
        return numbers(cache.dtype, count, width)

    def fill(self, name, rows=None):
        self.call("write", self.slot(name), self.new_rows(name) if rows is None else rows)

    def both(self, operation, *arguments):
        """What the store returns, and what the reference does."""
        expected = getattr(self.reference, operation)(*arguments)
        with self.checked(*self._pages_of(operation, arguments)):
            return getattr(self.store, operation)(*moved(list(arguments), self.device)), expected

    def call(self, operation, *arguments, tolerance=2e-5):
        found, expected = self.both(operation, *arguments)
        agree(found, expected, tolerance)
        return expected

    def assert_same_bytes(self):
        assert torch.equal(self.memory.cpu(), self.expected_memory)
