"""Running a case on a backend. `Trial.run` does it, and all that judges a backend calls that."""
