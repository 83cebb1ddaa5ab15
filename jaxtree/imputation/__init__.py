"""Multiple imputation, and inference from imputed data."""
