"""Code that is mounted only for the runs that need it, and so is in no template."""
