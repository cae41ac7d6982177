"""SGLang 1.0.1: --schedule-policy dfs-weight crashes on a streaming session's second turn.

The turn matches the session's `_VirtualNode`, which the policy looks up as a node of the tree.
"""

from weightless import LLAMA, Server

for policy in ("lpm", "dfs-weight"):
    server = Server(LLAMA, enable_streaming_session=True, schedule_policy=policy)
    server.open("s")
    for rid in ("first", "second"):
        server.send(rid, [1, 2, 3], new=2, session="s")
        server.run()
    assert server.finished == ["first", "second"]
