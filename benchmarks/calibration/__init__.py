"""Is each subject's likelihood within its tolerance, and does its error estimate cover the true error?

Nothing here shares a density, a rule or an optimiser with the service.
"""
