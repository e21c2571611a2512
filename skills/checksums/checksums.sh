#!/bin/sh
# A program in any language: it starts in the workspace, and the last line that it prints is its result.
set -eu

find . -type f ! -path ./SHA256SUMS -print0 | sort -z | xargs -0r sha256sum >/tmp/sums
cp /tmp/sums SHA256SUMS
echo "{\"files\": $(wc -l <SHA256SUMS), \"list\": \"SHA256SUMS\"}"
