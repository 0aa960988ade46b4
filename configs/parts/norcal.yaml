# Calibrates scores by class size at test time, with no training.
TEST.NORCAL_GAMMA: 0.6
