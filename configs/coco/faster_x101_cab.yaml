_BASE_: [faster_x101.yaml, ../parts/cab.yaml]
