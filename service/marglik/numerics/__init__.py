"""Symbolic expressions, their derivatives, and the vector interpreter that evaluates them."""
