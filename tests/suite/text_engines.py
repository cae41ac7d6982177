"""An engine that shows only logits. It keeps each request's text, and computes it anew."""

import os
from functools import lru_cache

import numpy as np
import torch

from multikv_contract import PoolFull, RollbackTooFar, Unsupported
from multikv_contract.sequences import Room
from multikv_models.checkpoints import CHECKPOINTS
from multikv_models.checkpoints.oracle import load_oracle


@lru_cache(maxsize=4096)
def logits(checkpoint, text):
    with torch.no_grad():
        return load_oracle(CHECKPOINTS[checkpoint])(text).numpy()


class Texts:
    narrow = False

    def __init__(self, folder, setup):
        assert (folder / "model.safetensors").is_file()
        self.checkpoint, self.texts, self.saved = folder.name, {}, {}
        size = setup.cache_tokens
        self.room = Room(cache_tokens=size, max_len=size, step_tokens=size, narrow=self.narrow)

    def used(self):
        return sum(map(len, self.texts.values()))

    def step(self, chunks):
        if self.used() + sum(len(chunk.tokens) for chunk in chunks) > self.room.cache_tokens:
            raise PoolFull("no cells")
        for chunk in chunks:
            self.texts[chunk.request] = self.texts.get(chunk.request, ()) + chunk.tokens
        return [self.logits(self.texts[c.request])[-len(c.tokens) :] for c in chunks]

    def logits(self, text):
        return logits(self.checkpoint, text)

    def rollback(self, request, length):
        if len(self.texts[request]) - length > 3:
            raise RollbackTooFar("no snapshot")
        self.texts[request] = self.texts[request][:length]
        return length

    def fork(self, request, child):
        self.texts[child] = self.texts[request]

    def save(self, request, name):
        self.saved[name] = self.texts[request]

    def restore(self, request, name):
        self.texts[request] = self.saved[name]

    def reload(self):
        self.texts = dict(self.texts)

    def free(self, request):
        del self.texts[request]


class KeepsADraft(Texts):
    def rollback(self, request, length):
        return super().rollback(request, length + 1) - 1


class ForksBeforeRollback(Texts):
    """A child gets its parent's text as it was after the last step."""

    def step(self, chunks):
        answers = super().step(chunks)
        self.stepped = dict(self.texts)
        return answers

    def fork(self, request, child):
        self.texts[child] = self.stepped.get(request, self.texts[request])


class RestoresNothingOverARequest(Texts):
    def restore(self, request, name):
        self.texts.setdefault(request, self.saved[name])


class Leaks(Texts):
    lost = 0

    def used(self):
        return super().used() + self.lost

    def free(self, request):
        self.lost += len(self.texts.pop(request))


class RefusesHalfway(Texts):
    def step(self, chunks):
        return [Texts.step(self, [chunk])[0] for chunk in chunks]


class Aborts(Texts):
    def fork(self, request, child):
        os.write(2, b"ASSERT(cell.pos >= 0) failed\n")
        os.abort()


class StepsOnly(Texts):
    def refuse(self, *_):
        raise Unsupported("it only steps")

    rollback = fork = save = restore = reload = refuse


class Narrow(Texts):
    narrow = True

    def logits(self, text):
        noise = np.random.default_rng(len(text)).uniform(-2e-3, 2e-3, (len(text), 1))
        return (super().logits(text) + noise).astype(np.float32)


class UndeclaredNarrow(Narrow):
    narrow = False


class NarrowKeepsADraft(Narrow, KeepsADraft):
    pass


class NarrowAndAlwaysWrong(Narrow):
    def logits(self, text):
        return super().logits(text[::-1])


def backend(engine, **declared):
    return type(engine.__name__, (), {"sequences": engine, "name": engine.__name__, **declared})


Right, Aborting, Stepping = map(backend, (Texts, Aborts, StepsOnly))
