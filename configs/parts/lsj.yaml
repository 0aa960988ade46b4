# Large-scale jitter (Ghiasi et al., 2021). It is a strong augmentation, meant for long schedules.
INPUT.SCALE_JITTER: {ENABLED: True, RANGE: [0.1, 2.0], SIZE: 1024}
