"""The HTTP layer: schemas, routes, problem responses and admission control."""
