"""A judge for each level. A judge returns if all holds, and raises `Mismatch` if not."""
