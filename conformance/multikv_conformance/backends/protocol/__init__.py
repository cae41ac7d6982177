"""The protocol of docs/protocol.md: `client` reaches an engine, and `server` is one."""

VERSION = 1
