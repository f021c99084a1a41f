"""The unconstrained coordinates in which a fit searches, and their map to the parameters of the model."""
