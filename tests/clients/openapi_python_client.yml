# The generator skips replies of a type that it does not know.
content_type_overrides:
  image/svg+xml: text/plain
