# For skills that call an API. Only the host can choose it.
extends: default
