"""The suite: every check as a pytest test. Nothing else in multikv imports pytest."""
