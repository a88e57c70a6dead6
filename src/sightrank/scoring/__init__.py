"""Features, calibration and fusion. Nothing here loads a model."""
