"""Moments under a mean h(eta + z'b): closed forms and integrals in one or two normal variables."""
