"""The schemas of requests and replies, with one module for each topic."""
