"""The inputs that backends are judged on: named scenarios, and generated ones."""
