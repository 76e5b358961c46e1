"""Data sets, text, tables and other people's loaders. The bundled README gives the sources."""
