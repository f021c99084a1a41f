"""The marginal likelihood and its derivatives. Start at `protocol`; `dispatch` selects an implementation."""
