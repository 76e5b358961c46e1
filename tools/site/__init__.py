"""The course as a static website. Sphinx builds it; these files write its pages."""
