"""Profiles, mounts, launchers, limits and workspaces."""
