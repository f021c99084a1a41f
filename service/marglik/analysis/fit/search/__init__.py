"""The global search: local searches from several starts, and the choice among their results."""
