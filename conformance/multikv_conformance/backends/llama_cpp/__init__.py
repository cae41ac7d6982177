"""Real llama.cpp as a backend."""
