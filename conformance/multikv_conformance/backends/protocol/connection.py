"""Requests and their answers: ids, error codes, timeouts, and what becomes of a broken engine."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from multikv_conformance.backends.protocol.failure import ProtocolError
from multikv_conformance.backends.protocol.fields import Field, whole_text
from multikv_conformance.backends.protocol.process import EngineProcess, Misbehaved, excerpt
from multikv_conformance.machine import require_room
from multikv_contract import BadInput, MultikvError, Unsupported
from multikv_contract.json_text import parse_json

TIMEOUT_VARIABLE = "MULTIKV_TIMEOUT"
SECONDS = 30.0
SECONDS_WITH_TENSORS = 180.0  # the first such request may load a framework and compile kernels
_ANSWERS = (
    "An engine answers each request with one flushed line of JSON, and logs only to stderr."
    f" {TIMEOUT_VARIABLE} sets the seconds that it has."
)
_EXITS = "An engine exits with 0 at the end of its input."
_STOPPED = "the engine was stopped after an earlier failure"


class Connection:
    """An engine that breaks the exchange of lines is stopped. That fails once; the rest skips."""

    def __init__(self, command: str) -> None:
        self._seconds = chosen_seconds()
        self._process = EngineProcess(command)
        self._id = 0

    @property
    def folder(self) -> Path:
        """For the files of a request."""
        self._require_running()
        return self._process.folder

    @property
    def stopped(self) -> bool:
        return not self._process.running

    def ask(
        self,
        op: str,
        fields: dict[str, object] | None = None,
        refusals: Sequence[type[MultikvError]] = (),
        *,
        slow: bool = False,
    ) -> Field:
        """The result. Raises `Unsupported` or one of `refusals` if the engine answers its code."""
        self._require_running()
        self._id += 1
        request = json.dumps({"id": self._id, "op": op, **(fields or {})}, ensure_ascii=False)
        seconds = self._seconds or (SECONDS_WITH_TENSORS if slow else SECONDS)
        with self._stopping(f"asked for {op}", _ANSWERS):
            answer = self._parse(self._process.exchange(request.encode(errors="replace"), seconds))
        if "result" in answer:
            result = Field(answer["result"], f"the answer to {op}", "result")
            result.names()
            return result.about(result.subject)
        error = Field(answer["error"], f"the answer to {op}", "error")
        code, message = error["code"].text(), whole_text(str(error["message"].value or ""))[:500]
        kinds = {kind.code: kind for kind in refusals} | {Unsupported.code: Unsupported}
        if code in kinds:
            raise kinds[code](message or f"the engine answers {op} with {code}")
        difference = f"asked for {op}, it answered the error {code[:60]}: {message}"
        raise self.failure(difference, f"The errors that answer {op} are: {', '.join(kinds)}.")

    def failure(self, difference: str, rule: str) -> ProtocolError:
        require_room(self._process.folder.parent)
        return ProtocolError("the engine", difference, rule, self._process.log())

    def close(self) -> None:
        """Ends the engine's input. Raises `ProtocolError` unless it then exits with 0."""
        if self._process.running:
            with self._stopping("at the end of its input", _EXITS):
                self._process.end_input(self._seconds or SECONDS)
            self.stop()

    def stop(self) -> None:
        self._process.stop()

    def _require_running(self) -> None:
        if self.stopped:
            raise Unsupported(_STOPPED)

    @contextmanager
    def _stopping(self, occasion: str, rule: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.stop()
            if isinstance(error, Misbehaved):
                raise self.failure(f"{occasion}, it {error}", rule) from None
            raise

    def _parse(self, line: bytes) -> dict[str, object]:
        try:
            answer = parse_json(line.decode())
        except UnicodeDecodeError:
            raise Misbehaved(f"wrote {excerpt(line)}, which is not UTF-8") from None
        except BadInput as error:
            raise Misbehaved(f"wrote {excerpt(line)}: {whole_text(error.cause):.300}") from None
        if not isinstance(answer, dict) or ("result" in answer) == ("error" in answer):
            raise Misbehaved(f"wrote {excerpt(line)}, not an object with a result or an error")
        if type(answer.get("id")) is not int or answer["id"] != self._id:
            got = json.dumps(answer.get("id"))[:60]
            raise Misbehaved(f"answered with the wrong id: expected {self._id}, got {got}")
        return answer


def chosen_seconds() -> float | None:
    text = os.environ.get(TIMEOUT_VARIABLE, "").strip()
    if not text:
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise BadInput(f"must be a number of seconds above 0, not {text!r}", TIMEOUT_VARIABLE)
    return seconds
