# /etc/runnerd/config.yaml. docs/deployment.md describes every key.
socket_group: runnerd
state: /var/lib/runnerd
workspaces: /var/lib/runnerd/workspaces
cgroups: required

# Without this key, the bundled skills are served. The service can't see /home, /root or /tmp.
# skills: [/srv/skills]
