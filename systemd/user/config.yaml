# ~/.config/runnerd/config.yaml. docs/deployment.md describes every key.
cgroups: required

# Without this key, the bundled skills are served.
# skills: [~/skills]
