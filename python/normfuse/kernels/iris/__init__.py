"""The kernel of the Iris transport. It is compiled on first use, never into the object."""
