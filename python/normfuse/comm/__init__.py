"""Collectives fused with the norm, over three transports."""
