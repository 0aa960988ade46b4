# A class-agnostic refiner after the box head. Masks are drawn in the refined boxes.
MODEL.REFINER.ENABLED: True
