"""Plug-ins that plan rightly, but for what they do on one check."""

import ctypes
import itertools
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from multikv_reference import ReferenceBackend

REFERENCE = ReferenceBackend()


class Unruly:
    def plan(self, topology, options):
        print("planning", options.policy)
        if options.policy == "vllm":
            self.act()
        return REFERENCE.plan(topology, options)


class Raises(Unruly):
    calls = itertools.count()

    def act(self):
        print("call", next(self.calls))
        logging.warning("from a logger")
        ctypes.CDLL(None).printf(b"from C\n")
        try:
            Path("no-such-file").read_text()
        except OSError as error:
            raise ValueError("no table") from error


class PlansWrongly:
    def plan(self, topology, options):
        for number in range(3000):
            print("line", number, "x" * 500)
        return REFERENCE.plan(topology, type(options)(**vars(options) | {"max_len": 1}))


class Exits(Unruly):
    def act(self):
        sys.exit(0)


class Leaves(Unruly):
    def act(self):
        os._exit(0)


class Crashes(Unruly):
    def act(self):
        Path("started").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        ctypes.string_at(0)


class Aborts(Unruly):
    def act(self):
        os.abort()


class Terminates(Unruly):
    def act(self):
        signal.raise_signal(signal.SIGTERM)


class Spins(Unruly):
    def act(self):
        while True:
            print(REFERENCE)


class HangsInC(Unruly):
    def act(self):
        ctypes.PyDLL(None).sleep(600)


class FailsThenCrashes(Crashes):
    def plan(self, topology, options):
        assert options.layout != "block" or options.policy != "published"
        return super().plan(topology, options)


class Slow:
    def plan(self, topology, options):
        time.sleep(0.05)
        return REFERENCE.plan(topology, options)


class Stops(Unruly):
    has_stopped = False

    def act(self):
        if not self.has_stopped:
            self.has_stopped = answer = 6 * 7  # noqa: F841
            breakpoint()
            time.sleep(float(os.environ.get("PAUSE", 0)))


class Greedy(Unruly):
    def act(self):
        bytearray(2**60)


class GreedyOnTheGpu(Unruly):
    def act(self):
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB.")


class FillsTheDisk(Unruly):
    def act(self):
        Path("/dev/full").write_text("a kernel")


class Quiet(Unruly):
    def act(self):
        pass
