"""The only ways out of a sandbox: the proxy, and the gateway to the model."""
