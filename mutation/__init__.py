"""Mutation testing of both backends, judged by the conformance suite. See docs/mutation.md."""
