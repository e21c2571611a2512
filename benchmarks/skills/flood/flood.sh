#!/bin/sh
# A program, because the daemon keeps more of its stdout than of a handler's.
head -c "$1" /dev/zero | tr "\0" x
printf "\n{}\n"
