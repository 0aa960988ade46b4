_BASE_: r50_ce_agnostic_2x.yaml
TEST.ORACLE_CLASSES: True
