# r50_best with the refiner, which gains on RealTail. It has not yet been run on LVIS.
_BASE_: [r50_best.yaml, ../parts/refine.yaml]
