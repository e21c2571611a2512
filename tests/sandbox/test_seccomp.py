"""Each call is made with arguments that would do nothing, and that would fail in another way without the filter."""

import errno
import platform
import random
import socket
import struct
import termios

import pyseccomp
import pytest

from runnerd.sandbox import seccomp
from tests.lab import DELEGATE, data, ending

DENIED = """unshare setns clone3 mount umount2 pivot_root chroot open_tree move_mount fsopen ptrace process_vm_readv
    pidfd_getfd bpf perf_event_open keyctl add_key request_key io_uring_setup io_setup userfaultfd init_module
    kexec_load open_by_handle_at personality syslog vmsplice kcmp process_vm_writev""".split()  # noqa: SIM905
CALL = """
    libc = ctypes.CDLL(None, use_errno=True)
    def call(*words):
        return errno.errorcode[ctypes.get_errno()] if libc.syscall(*map(ctypes.c_long, words)) < 0 else "allowed"
    return {name: call(*words) for name, words in input.items()}
"""


def number(name, architecture=pyseccomp.Arch.NATIVE):
    return pyseccomp.resolve_syscall(architecture, name)


def answers(jail, calls):
    return data(jail.python(CALL, "import ctypes, errno", input=calls))


def test_calls_outside_the_list_do_not_exist(jail):
    calls = {name: [number(name), -1, 0, 0, 0, 0] for name in DENIED}
    assert answers(jail, calls) == dict.fromkeys(DENIED, "ENOSYS")


def test_some_calls_are_allowed_for_some_arguments_only(jail):
    invalid = 0x800  # CLONE_SIGHAND without CLONE_VM: no kernel would make this process
    calls = {
        "a user namespace": [number("clone"), 0x10000000 | invalid, 0, 0, 0, 0],
        "typing into a terminal": [number("ioctl"), -1, termios.TIOCSTI, 0],
        "the same, with high bits": [number("ioctl"), -1, termios.TIOCSTI | 1 << 32, 0],
        "the console": [number("ioctl"), -1, termios.TIOCLINUX, 0],
        "a network's flags": [number("ioctl"), -1, 0x8914, 0],
        "init's limits": [number("prlimit64"), 1, -1, 0, 0],
        "vsock": [number("socket"), socket.AF_VSOCK, -1, 0],
        "netfilter": [number("socket"), socket.AF_NETLINK, -1, 12],
    }
    assert answers(jail, calls) == dict.fromkeys(calls, "ENOSYS")
    assert answers(jail, {"plain": [number("clone"), invalid, 0, 0, 0, 0]}) == {"plain": "EINVAL"}


def test_what_a_limit_would_miss_is_refused(jail):
    calls = {name: [number(name), -1, 0, 0, 0, 0] for name in ("memfd_create", "shmdt", "fallocate", "fsetxattr")}
    found = answers(jail, calls)
    assert {found["fallocate"], found["fsetxattr"]} <= {"EOPNOTSUPP", "ENOTSUP"}
    assert [found[name] == "ENOSYS" for name in ("memfd_create", "shmdt")] == [not DELEGATE] * 2


def test_a_foreign_abi_ends_the_process(jail):
    if platform.machine() == "x86_64":
        result = jail.python("import ctypes; ctypes.CDLL(None).syscall(0x40000000 | 39)")  # x32's getpid
        assert ending(result) == ("failed", "signal")
        assert "SIGSYS" in result.envelope["error"]
    assert decide(seccomp.compile_filter(cgroup=False), pyseccomp.Arch.X86, 20) == pyseccomp.KILL_PROCESS


@pytest.mark.parametrize("name", ["X86_64", "AARCH64"])
def test_the_filter_for_each_architecture(name):
    architecture = getattr(pyseccomp.Arch, name)
    program = seccomp.compile_filter(cgroup=False, architecture=name)

    def verdict(call, *arguments):
        return decide(program, architecture, number(call, architecture), *arguments)

    assert {verdict(call) for call in ("openat", "newfstatat", "ppoll", "clone", "execve")} == {pyseccomp.ALLOW}
    assert {verdict(call) for call in DENIED} == {verdict("clone", 0x10000000)} == {pyseccomp.ERRNO(errno.ENOSYS)}


@pytest.mark.parametrize("cgroup", [False, True])
@pytest.mark.parametrize("name", ["X86_64", "AARCH64"])
def test_the_two_steps_decide_as_the_one_filter_does(name, cgroup):
    architecture, chance = getattr(pyseccomp.Arch, name), random.Random(1)
    whole = seccomp.compile_filter(cgroup=cgroup, architecture=name)
    wide, narrowing = seccomp.compile_in_two_steps(cgroup=cgroup, architecture=name)
    words = [0, 1, 2, 16, 0x8914, 0x8914 | 1 << 32, 0x10000000, termios.TIOCSTI, termios.FIONREAD, 2**32 - 1]
    with_conditions = [number(call, architecture) for call in ("clone", "ioctl", "prlimit64", "setpriority", "socket")]
    for call in [*range(512), 0x40000000 | 39, *with_conditions * 60]:
        asked = (architecture, call, *chance.choices(words, k=3))
        refusals = [
            verdict for verdict in (decide(narrowing, *asked), decide(wide, *asked)) if verdict != pyseccomp.ALLOW
        ]
        assert [*refusals, pyseccomp.ALLOW][0] == decide(whole, *asked), asked


def test_every_name_in_the_list_is_a_system_call():
    names = " ".join(
        (seccomp.ALLOWED | seccomp.ALLOWED_IN_A_CGROUP | seccomp.UNSUPPORTED | seccomp.FOR_TEMPLATES).values()
    ).split()
    assert {name for name in names if number(name) == -1} <= {"fchmodat2", "futex_waitv"}  # newer than some libseccomps


def decide(program, architecture, call, *arguments):
    """Run classic BPF, as far as libseccomp uses it."""
    seccomp_data = struct.pack("iIQ6Q", call, architecture, 0, *(*arguments, 0, 0, 0, 0, 0, 0)[:6])
    instructions = list(struct.iter_unpack("HBBI", program))
    position = value = 0
    while True:
        code, if_true, if_false, constant = instructions[position]
        position += 1
        if code == 0x06:
            return constant
        if code == 0x20:
            (value,) = struct.unpack_from("I", seccomp_data, constant)
        elif code == 0x54:
            value &= constant
        elif code == 0x05:
            position += constant
        else:
            holds = {0x15: value == constant, 0x25: value > constant, 0x35: value >= constant}[code]
            position += if_true if holds else if_false
