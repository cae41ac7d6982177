"""From `config.json` to a topology; the miniatures; and their forward pass over any store."""
