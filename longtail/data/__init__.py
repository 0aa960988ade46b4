"""From annotation files and folders of images to batches.

The modules that read annotations and images do not import torch, so that checking and scoring
start at once. Those that make samples and batches do.
"""
