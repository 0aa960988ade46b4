"""MosaicOS (Zhang et al., 2021): object-centric images, their mosaics and their pseudo-labels."""
