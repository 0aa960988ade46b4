# Add it to a recipe, with the file that make_trees.py writes.
MODEL:
  PROPOSAL_GENERATOR.NAME: ResamplingRPN
  ROI_BOX_HEAD:
    NUM_FC: 1  # the classifier has the second hidden layer
    CLASSIFIER.NAME: ForestClassifier
    CLS_LOSS.NAME: Forest
