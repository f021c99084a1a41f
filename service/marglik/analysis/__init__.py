"""What users ask for: likelihoods, predictions, fits and diagnostics."""
