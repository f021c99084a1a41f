"""Moments by adaptive quadrature over all effects. This general path accepts any family and any predictor."""
