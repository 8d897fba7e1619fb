"""One drop-in module for each outside API. They translate calls, and launch nothing themselves."""
