"""From annotation files and folders of pictures to batches.

Only `mapper` and `loader` import torch, so that checking and scoring start at once.
"""
