"""What passes are built from: the runner of their steps, and the analyses and edits they share."""
