"""Checks that run each row again by itself, on the inputs that reached it."""
