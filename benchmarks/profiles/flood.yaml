extends: default
limits: {output_mb: 128}
max_limits: {output_mb: 128}
