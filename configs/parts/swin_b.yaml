_BASE_: swin_t.yaml
MODEL:
  WEIGHTS: timm/swin_base_patch4_window7_224.ms_in22k_ft_in1k
  TIMM: {NAME: swin_base_patch4_window7_224, DROP_PATH: 0.3}
