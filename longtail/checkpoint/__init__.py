"""Weight files, matching their tensors to a model by name, and saved runs."""
