"""GLMM trees: model-based trees whose rows share random effects."""
