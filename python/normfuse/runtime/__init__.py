"""Find and load the compiled object, launch through JIT, and choose between them."""
