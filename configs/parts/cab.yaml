# The class-agnostic branch: each class's regressor is half its own and half everyone's.
MODEL.ROI_BOX_HEAD.SHARING.ALPHA: 0.5
