"""Both ends of the protocol. The engine is `multikv serve`'s own server, in this process."""

import json
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import cache
from io import StringIO
from pathlib import Path
from random import Random
from typing import Any
from unittest.mock import patch

import safetensors.torch
import torch

from fuzz import seeds
from fuzz.spoil import damaged, saved, spoilt
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.backends.protocol import connection
from multikv_conformance.backends.protocol.failure import ProtocolError
from multikv_conformance.backends.protocol.server import Server
from multikv_conformance.golden.check import golden_trial
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import Case, Level, MultikvError, Unsupported
from multikv_contract.formats import from_json

Exchange = Callable[[Server, bytes], bytes]

_CHEAP: tuple[Level, ...] = ("plan", "index", "index", "allocate", "allocate")
_LEVELS: tuple[Level, ...] = (*_CHEAP, *_CHEAP, "store", "store", "forward")
_FIRST_EVENTS = 3


class _Stop(BaseException):
    """Ends a conversation, past the judges."""


def replies(random: Random, folder: Path) -> str:
    """One answer is spoilt. The judges must pass it or say what is wrong, and never crash."""
    name, level, target = _moment(random, folder)

    def exchange(server: Server, line: bytes) -> bytes:
        request, answer = json.loads(line), json.loads(server.answer(line))
        if request["id"] != target:
            return json.dumps(answer).encode()
        if "output" in request and random.randrange(4):
            _spoil_tensors(random, Path(request["output"]))
        elif "result" in answer and random.randrange(8) < 7:
            answer["result"] = spoilt(random, answer["result"], seeds.OPTIONAL_FIELDS)
        else:
            answer = spoilt(random, answer, {"error": {"code": "pool_full", "message": "full"}})
        return saved(random, answer)

    try:
        _converse(name, level, "reference", folder, exchange)
    except Unsupported:
        return f"{level}: skipped"
    except ProtocolError:
        return "hello: failed"
    except Mismatch as failure:
        if not isinstance(failure.__cause__, ProtocolError | MultikvError | None):
            raise
        return f"{level}: failed"
    return f"{level}: passed"


def requests(random: Random, folder: Path) -> str:
    """One request is spoilt, and a few more follow. Each gets an answer that a client can read."""
    name, level, target = _moment(random, folder)
    codes: list[str] = []

    def exchange(server: Server, line: bytes) -> bytes:
        request = json.loads(line)
        if request["id"] < target:
            return server.answer(line).encode()
        if request["id"] == target:
            line = _spoilt_request(random, request)
        with redirect_stderr(StringIO()) as log:
            answer = server.answer(line)
        codes.append(json.loads(answer).get("error", {}).get("code", "result"))
        assert codes[-1] != "internal", log.getvalue()
        if codes[-1] != "result" or len(codes) > 8:
            raise _Stop
        return answer.encode()

    try:
        _converse(name, level, random.choice(("optimized", "reference")), folder, exchange)
    except Mismatch as failure:
        if isinstance(failure.__cause__, AssertionError):
            raise failure.__cause__ from None
    except (_Stop, Unsupported, ProtocolError):
        pass
    return f"{level}: {codes[0] if codes else 'not reached'}"


def _spoilt_request(random: Random, request: dict[str, Any]) -> bytes:
    """Paths stay as they are, so that nothing outside the scratch folder is touched."""
    if "input" in request and random.randrange(2):
        _spoil_tensors(random, Path(request["input"]))
        return json.dumps(request).encode()
    paths = {
        key: request.pop(key) for key in ("input", "output", "memory", "folder") if key in request
    }
    changed = spoilt(random, request, seeds.OPTIONAL_FIELDS)
    if paths and isinstance(changed, dict):
        return json.dumps(changed | paths).encode()
    return saved(random, changed)


def _spoil_tensors(random: Random, path: Path) -> None:
    if not path.exists():
        return
    tensors = safetensors.torch.load(path.read_bytes())
    name = random.choice(sorted(tensors))
    tensor = tensors.pop(name)
    changes: list[Callable[[], torch.Tensor]] = [
        lambda: tensor[:-1],
        lambda: tensor[..., :-1],
        lambda: tensor[..., :0],
        lambda: tensor[None],
        lambda: tensor.flatten(),
        lambda: tensor.sum(),
        lambda: torch.cat([tensor, tensor], -1),
        lambda: tensor.to(random.choice((torch.int64, torch.bfloat16, torch.bool, torch.float64))),
        lambda: torch.full_like(tensor, random.choice((-1, 2**31 - 1))),
        lambda: (tensor / 0).to(tensor.dtype),
    ]
    if random.randrange(8) < 7:
        tensors[name] = random.choice(changes)().contiguous()
    data = safetensors.torch.save(tensors)
    path.write_bytes(damaged(random, data) if random.randrange(8) == 7 else data)


def _moment(random: Random, folder: Path) -> tuple[str, Level, int]:
    """A case, a level, and the id of a request there. Every op is as likely as any other."""
    name, level = random.choice(seeds.MINIATURES), random.choice(_LEVELS)
    if (name, level) not in _IDS:
        ids: dict[str, list[int]] = {}

        def exchange(server: Server, line: bytes) -> bytes:
            request = json.loads(line)
            ids.setdefault(request["op"], []).append(request["id"])
            return server.answer(line).encode()

        _converse(name, level, "reference", folder, exchange)
        _IDS[name, level] = list(ids.values())
    return name, level, random.choice(random.choice(_IDS[name, level][::-1]))


_IDS: dict[tuple[str, Level], list[list[int]]] = {}


@cache
def _case(name: str, level: Level) -> Case:
    """With no `expect`, so that the engine's own plan is asked for and run."""
    value = seeds.golden(name) | {"expect": None}
    if level in ("store", "forward"):
        value["events"] = value["events"][:_FIRST_EVENTS]
    return from_json(Case, value)


def _converse(name: str, level: Level, backend: str, scratch: Path, answer: Exchange) -> None:
    server = Server(load_candidate(("--backend", backend)))

    class Loopback:
        folder, running, log, stop = scratch, True, tuple, tuple

        def exchange(self, line: bytes, seconds: float) -> bytes:
            return answer(server, line)

    with patch.object(connection, "EngineProcess", lambda command: Loopback()):
        golden_trial(_case(name, level), load_candidate(("--exec", "engine"))).run(level)
