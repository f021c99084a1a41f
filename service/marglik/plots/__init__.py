"""Figures as SVG. The numbers in them come from the analyses."""
