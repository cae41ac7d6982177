"""A miniature of a user's own model. Only `config` and `narrow` load without torch."""
