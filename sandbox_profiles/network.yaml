# For skills that call an API: they get the public hosts that they declare. Only the host can choose it.
extends: default
network: {grants: declared}
