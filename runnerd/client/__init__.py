"""The host's side of the socket."""
