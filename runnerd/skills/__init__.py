"""Skill folders: finding them and reading what they declare."""
