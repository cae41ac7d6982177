"""Results and plans, written for people and for CI."""
