"""Finding a backend, and reaching one that runs in another process."""
