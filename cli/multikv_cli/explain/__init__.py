"""Plans in words and pictures, for `multikv plan` and `multikv diff`."""
