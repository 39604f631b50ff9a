"""The measurements behind the defaults, and simpleNN's own studies."""
