"""SGLang 1.0.1: another prompt's chunks take the window pool, and a running request is aborted.

A prompt is admitted with room for one window, and then holds a window and its chunks. The next
decode finds no room, and a chunked prefill is never retracted. Each request fits the pool alone.
"""

import sys

from weightless import WINDOWED, Server, compare


def two_requests(turns_apart: int) -> list[str]:
    server = Server(WINDOWED, chunked_prefill_size=12, swa_full_tokens_ratio=64 / 512)
    server.send("a", [1] * 20, new=10)
    server.run(turns=turns_apart)
    server.send("b", [2] * 100, new=1)
    server.run(turns=200)
    sent = server.ipc_channels.send_to_tokenizer.send_output.call_args_list
    aborts = [f"{call.args[0].rid} is aborted: {call.args[0].finished_reason}" for call in sent]
    return [*aborts, *server.faults()]


def main() -> int:
    return compare(control=two_requests(50), trial=two_requests(4))


if __name__ == "__main__":
    sys.exit(main())
