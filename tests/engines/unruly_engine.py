"""`unruly_engine.py HABIT OP FOLDER`: an engine that shows a bad habit at a request, or at `end`.

It has two children, one in a session of its own. FOLDER gets a file named for each process id.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

HELLO = {"name": "unruly", "levels": ["plan"], "policies": ["published"], "layouts": ["block"]}


def flood(stream, data):
    while True:
        os.write(stream, data)


def misbehave(habit, number):
    os.write(2, b"an early line\n" * 50 + b"my last words\n")
    skip = json.dumps({"id": number, "error": {"code": "unsupported"}}).encode() + b"\n"
    {
        "exit": lambda: os._exit(3),
        "quit": lambda: os._exit(0),
        "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "hang": lambda: None,
        "no-newline": lambda: os.write(1, skip[:-1]),
        "flood": lambda: flood(1, b"x" * 2**16),
        "flood-lines": lambda: flood(1, b"y\n" * 2**10),
        "flood-log": lambda: flood(2, b"my last words\n" * 2**12),
        "junk": lambda: os.write(1, b"Loading \x1b[2J...\n"),
        "binary": lambda: os.write(1, b"\xff\xfe\n"),
        "nested": lambda: os.write(1, b"[" * 50000 + b"\n"),
        "list": lambda: os.write(1, b"[1]\n"),
        "wrong-id": lambda: os.write(1, b'{"id": 77, "result": {}}\n'),
        "no-id": lambda: os.write(1, b'{"result": {}}\n'),
    }[habit]()
    time.sleep(100)


def main(habit, op, folder):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    children = [subprocess.Popen(["sleep", "100"], start_new_session=new) for new in (False, True)]
    for number in (os.getpid(), *(child.pid for child in children)):
        Path(folder, str(number)).touch()
    for line in sys.stdin:
        request = json.loads(line)
        if request["op"] == op:
            Path(folder, "misbehaving").touch()
            misbehave(habit, request["id"])
        skip = {"error": {"code": "unsupported", "message": "not today"}}
        answer = {"result": HELLO} if request["op"] == "hello" else skip
        print(json.dumps({"id": request["id"]} | answer), flush=True)
        if habit == "deaf":
            misbehave("hang", 0)
    if op == "end":
        misbehave(habit, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
