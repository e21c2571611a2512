# /etc/runnerd/config.yaml. docs/deployment.md describes every key.
socket_group: runnerd
state: /var/lib/runnerd
workspaces: /var/lib/runnerd/workspaces
cgroups: required

# Without this key, the bundled skills are served. The service can't see /home, /root or /tmp.
# skills: [/srv/skills]

# Where the way out is a proxy. A service doesn't have your shell's $HTTPS_PROXY, nor your pip and npm settings.
# upstream_proxy: http://proxy.example.com:3128
