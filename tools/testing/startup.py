"""Loaded before pytest's other plugins, to spare each of its processes a slow import."""

import sys

# jsonschema, which nbval imports, would spend a second on a grammar that no notebook needs.
sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
