"""Names that the daemon and the guest agree on."""

PACKAGE = "_runnerd"  # what the guest is called inside, where a skill may have its own `guest`

ARCHIVE = "/.runnerd/guest.zip"
SECCOMP = "/.runnerd/seccomp.bpf"
CONTEXT = "/.runnerd/context.json"
STDIN = "/.runnerd/stdin"
NEXT_ROOT = "/.next"  # in a template: where each of its children builds a root

EXIT_PORT = 61080  # on the sandbox's loopback: the proxy and the gateway. Above the ephemeral ports

UID = GID = 1000

MAX_PACKET = 128 * 1024
MAX_FDS = 250  # the kernel passes 253 in one message
