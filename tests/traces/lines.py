"""Short ways to write the lines of a trace."""

ALL, STATE = {"keep": "all", "block_tokens": 4}, {"keep": "state", "block_tokens": 4}
WINDOW = {"keep": "window", "span": 4, "block_tokens": 2}
RING = {"keep": "ring", "span": 3, "block_tokens": 4}
TEXT = list(range(10, 30))


def header(*groups, blocks=9, **fields):
    pools = [{"blocks": blocks, "reserved": [0]}]
    return {"multikv": 1, "op": "trace", "pools": pools, "groups": groups or [ALL], **fields}


def request(name, length, **fields):
    return {"op": "request", "request": name, "tokens": TEXT[:length], **fields}


def chunk(name, start, end, *tables, **fields):
    return {"request": name, "start": start, "tokens": TEXT[start:end], "tables": tables, **fields}


def step(*arguments, padding=(), **fields):
    return {"op": "step", "chunks": [chunk(*arguments, **fields)], "padding": padding}


def line(op, name=None, **fields):
    return {"op": op, "request": name, **fields}


def state(read, *saved):
    return {"states": [{"group": 0, "read": read, "saved": saved}]}
