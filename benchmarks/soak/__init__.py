"""A long mixed load on a real daemon, with kills, and an audit of every run. See docs/soak.md."""
