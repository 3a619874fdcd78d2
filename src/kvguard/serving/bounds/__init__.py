"""Bounds on what one request may hold, and on what a tenant's sessions may remember (G11, G12)."""
