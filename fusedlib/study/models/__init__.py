"""A whole model in the embedded engine, with a fusion off and on."""
