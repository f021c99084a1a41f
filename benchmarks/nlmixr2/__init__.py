"""The race against nlmixr2 on pharmacokinetic tables."""
