"""Compiled densities and derivatives of Bernoulli, Poisson and beta rows under a linear predictor.

They replace the interpreter inside the general path, which still finds the modes and chooses the nodes. "Fused" means
that the predictor, the density and the sum over a group's rows are one pass over a vector of nodes.
"""
