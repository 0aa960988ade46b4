"""The types that pass between the data, the model and the evaluation."""
