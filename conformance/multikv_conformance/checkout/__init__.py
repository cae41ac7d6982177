"""What a checkout of an engine has changed, and which of those lines a run reaches."""
