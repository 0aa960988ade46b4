"""The batched Faster, Mask and Cascade R-CNN."""
