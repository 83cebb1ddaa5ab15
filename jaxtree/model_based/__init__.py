"""Model-based trees: a regression in each node, split where its coefficients are unstable."""
