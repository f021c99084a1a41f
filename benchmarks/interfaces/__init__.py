"""Looks for slow paths: every endpoint and model kind through each way in, at three sizes and on difficult shapes."""
