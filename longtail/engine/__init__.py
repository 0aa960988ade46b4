"""Running a config: its stages, their training loops, checkpoints and evaluation."""
