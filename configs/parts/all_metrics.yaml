TEST.METRICS: [fixed, pool, boundary]
