"""What the passes that freeze a program have in common."""
