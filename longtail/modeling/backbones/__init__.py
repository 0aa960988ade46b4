"""ResNets, hierarchical timm models and plain ViTs, each under a feature pyramid."""
