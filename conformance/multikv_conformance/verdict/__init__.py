"""What a judge finds, and what a run comes to."""
