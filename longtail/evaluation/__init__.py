"""Running a model over a dataset, and scoring what it found. Scoring does not import torch."""
