# A class-agnostic refiner after the box head. Masks are drawn in the refined boxes. Its gain is unmeasured.
MODEL.REFINER.ENABLED: True
