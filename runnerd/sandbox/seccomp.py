"""The system calls that a skill may make. Any other answers ENOSYS, so calls that a later kernel adds stay out.

Names that an architecture lacks are left out there, so one list serves x86-64 and arm64.

The kernel compiles a filter anew for each process that loads it. So the warm launcher reaches the same rules in two
steps: a template loads them once with a few calls added, and each worker loads a short filter that refuses those few.
"""

import errno
import functools
import os
import socket
import termios
from contextlib import suppress
from typing import Any

from runnerd.guest import kernel

ALLOWED = {
    "files and folders": """
        access chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 faccessat faccessat2
        fadvise64 fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl fdatasync flock fstat fstatfs fsync
        ftruncate futimesat getcwd getdents getdents64 lchown link linkat lseek lstat mkdir mkdirat mknod
        mknodat newfstatat open openat openat2 pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2
        read readahead readlink readlinkat readv rename renameat renameat2 rmdir sendfile splice stat statfs
        statx symlink symlinkat sync_file_range tee truncate umask unlink unlinkat utime utimensat utimes
        write writev""",
    "reading extended attributes, as ls and cp do": """
        fgetxattr flistxattr getxattr lgetxattr listxattr llistxattr""",
    "the process's own memory": """
        brk get_mempolicy madvise mbind membarrier mlock mlock2 mlockall mmap mprotect mremap msync munlock
        munlockall munmap pkey_alloc pkey_free pkey_mprotect set_mempolicy""",
    "processes and threads, which the pid namespace keeps among themselves": """
        arch_prctl execve execveat exit exit_group fork futex futex_waitv getpgid getpgrp getpid getppid getsid
        gettid pidfd_open prctl rseq set_robust_list set_tid_address setpgid setsid vfork wait4 waitid""",
    "signals, likewise": """
        kill pause pidfd_send_signal restart_syscall rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo
        rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sigaltstack signalfd signalfd4 tgkill
        tkill""",
    "identity, which can't change: only one uid exists and there are no capabilities": """
        capget capset getegid geteuid getgid getgroups getresgid getresuid getuid setfsgid setfsuid setgid
        setgroups setregid setresgid setresuid setreuid setuid""",
    "scheduling and limits, which can only be lowered": """
        getcpu getpriority getrlimit getrusage ioprio_get sched_get_priority_max
        sched_get_priority_min sched_getaffinity sched_getattr sched_getparam sched_getscheduler
        sched_rr_get_interval sched_yield setrlimit times""",
    "reading clocks, and timers": """
        alarm clock_getres clock_gettime clock_nanosleep getitimer gettimeofday nanosleep setitimer time
        timer_create timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create timerfd_gettime
        timerfd_settime""",
    "event loops": """
        epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2
        inotify_add_watch inotify_init inotify_init1 inotify_rm_watch poll ppoll pselect6 select""",
    "sockets, which the network namespace keeps inside; asyncio and browsers need them": """
        accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg recvmsg
        sendmmsg sendmsg sendto setsockopt shutdown""",
    "facts about the machine, and randomness": "getrandom sysinfo uname",
    "a program confining itself further": """
        landlock_add_rule landlock_create_ruleset landlock_restrict_self seccomp""",
}

ALLOWED_IN_A_CGROUP = {
    "memory that no process has to map: a cgroup counts it, a watchdog would miss it": """
        memfd_create msgctl msgget msgrcv msgsnd semctl semget semop semtimedop shmat shmctl shmdt shmget""",
}

# These fail with EOPNOTSUPP, on which programs fall back on slower ways.
UNSUPPORTED = {
    "takes gigabytes of disk between two samples": "fallocate",
    "stores data and ACLs that the disk limit doesn't see": """
        fremovexattr fsetxattr lremovexattr removexattr setxattr lsetxattr""",
}

# A template and its inits may also make these calls, use prlimit64 on others, and bring a loopback up.
FOR_TEMPLATES = {
    "a run's namespaces and mounts": "mount move_mount pivot_root setns umount2 unshare",
    "telling a child of vfork, whose memory is its parent's": "kcmp",
    "the rehearsal, and copying the pages that it has found": "memfd_create process_vm_writev",
}

# CLONE_NEWNS, NEWCGROUP, NEWUTS, NEWIPC, NEWUSER, NEWPID and NEWNET. clone3 keeps its flags where a
# filter can't read them, so it stays out and libc falls back on clone.
_NEW_NAMESPACE = 0x7E020000
# Others, such as vsock, reach past the network namespace or load rarely used kernel code.
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)
# Terminal requests but TIOCSTI and TIOCLINUX, which type into a terminal, and the FIO* ones that
# runtimes need. File systems' own requests stay out: some allocate disk as fallocate does.
_IOCTLS = """
    FIOASYNC FIOCLEX FIONBIO FIONCLEX FIONREAD TCFLSH TCGETS TCSBRK TCSETS TCSETSF TCSETSW TCXONC TIOCGPGRP
    TIOCGWINSZ TIOCNOTTY TIOCOUTQ TIOCPKT TIOCSCTTY TIOCSPGRP TIOCSWINSZ"""
_NUMBERED_IOCTLS = {
    "TCGETS2": 0x802C542A,
    "TCSETS2": 0x402C542B,
    "TCSETSW2": 0x402C542C,
    "TCSETSF2": 0x402C542D,
    "TIOCGPTN": 0x80045430,
    "TIOCSPTLCK": 0x40045431,
    "TIOCGPTPEER": 0x5441,
    "SIOCGIFNAME": 0x8910,
    "SIOCGIFCONF": 0x8912,
    "SIOCGIFFLAGS": 0x8913,
    "SIOCGIFINDEX": 0x8933,
}
_SCHEDULING = "sched_setaffinity sched_setattr sched_setparam sched_setscheduler"
_PID_BITS = 22


class SeccompUnavailable(Exception):
    pass


@functools.cache
def compile_filter(*, cgroup: bool, architecture: str = "NATIVE") -> bytes:
    """The BPF program. A call through a foreign ABI, whose numbers mean other things, kills the process."""
    return _skills_rules(cgroup, architecture).export()


@functools.cache
def compile_in_two_steps(*, cgroup: bool, architecture: str = "NATIVE") -> tuple[bytes, bytes]:
    """Return a template's program and a worker's. One on top of the other, they do what `compile_filter`'s does.

    They are stricter in one thing only: the pid of `prlimit64` must be 0 in all of its 64 bits.
    """
    wide = _skills_rules(cgroup, architecture)
    narrowing = _Rules(architecture, allows_the_rest=True)
    added = " ".join(sorted(_names(FOR_TEMPLATES) - _names(_allowed(cgroup))))
    wide.allow(f"{added} prlimit64")
    narrowing.refuse(added)
    narrowing.refuse("prlimit64", narrowing.is_not(0, 0))
    wide.allow("ioctl", wide.is_int(1, kernel.SIOCSIFFLAGS))
    narrowing.refuse("ioctl", narrowing.is_int(1, kernel.SIOCSIFFLAGS))
    return wide.export(), narrowing.export()


def _allowed(cgroup: bool) -> dict[str, str]:
    return ALLOWED | (ALLOWED_IN_A_CGROUP if cgroup else {})


def _names(groups: dict[str, str]) -> set[str]:
    return {name for names in groups.values() for name in names.split()}


def _skills_rules(cgroup: bool, architecture: str) -> "_Rules":
    rules = _Rules(architecture, allows_the_rest=False)
    for names in _allowed(cgroup).values():
        rules.allow(names)
    for names in UNSUPPORTED.values():
        rules.refuse(names, error=errno.EOPNOTSUPP)
    rules.allow("clone", rules.has_bits(0, _NEW_NAMESPACE, 0))
    rules.allow("prlimit64", rules.is_int(0, 0))  # Only on itself: lowering init's limits could stop its report.
    # Init enforces the limits, so nothing may slow it down. A pid other than 1 is 0, or has one of the higher bits.
    for mask, value in [(0xFFFFFFFF, 0), *((1 << bit, 1 << bit) for bit in range(1, _PID_BITS))]:
        rules.allow(_SCHEDULING, rules.has_bits(0, mask, value))
        rules.allow("setpriority", rules.is_int(0, os.PRIO_PROCESS), rules.has_bits(1, mask, value))
    for family in _FAMILIES:
        rules.allow("socket socketpair", rules.is_int(0, family))
    rules.allow("socket", rules.is_int(0, socket.AF_NETLINK), rules.is_int(2, socket.NETLINK_ROUTE))  # getaddrinfo
    for request in (*(getattr(termios, name) for name in _IOCTLS.split()), *_NUMBERED_IOCTLS.values()):
        rules.allow("ioctl", rules.is_int(1, request))
    return rules


class _Rules:
    """One filter, as libseccomp gathers it. A rule names calls, and holds where all of its conditions do."""

    def __init__(self, architecture: str, *, allows_the_rest: bool) -> None:
        try:
            import pyseccomp as seccomp
        except (OSError, RuntimeError) as error:
            raise SeccompUnavailable(f"{error}. Install libseccomp (apt-get install libseccomp2).") from None

        self._seccomp: Any = seccomp
        self._filter = seccomp.SyscallFilter(seccomp.ALLOW if allows_the_rest else seccomp.ERRNO(errno.ENOSYS))
        if architecture != "NATIVE" and not self._filter.exist_arch(getattr(seccomp.Arch, architecture)):
            self._filter.add_arch(getattr(seccomp.Arch, architecture))
            self._filter.remove_arch(seccomp.Arch.NATIVE)
        self._filter.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
        with suppress(OSError):  # a search tree, which is quicker to load and to run; since libseccomp 2.5
            self._filter.set_attr(seccomp.Attr.CTL_OPTIMIZE, 2)

    def allow(self, names: str, *conditions: object) -> None:
        self._add(self._seccomp.ALLOW, names, conditions)

    def refuse(self, names: str, *conditions: object, error: int = errno.ENOSYS) -> None:
        self._add(self._seccomp.ERRNO(error), names, conditions)

    def has_bits(self, position: int, mask: int, value: int) -> object:
        return self._seccomp.Arg(position, self._seccomp.MASKED_EQ, mask, value)

    def is_int(self, position: int, value: int) -> object:
        return self.has_bits(position, 0xFFFFFFFF, value)  # the kernel ignores the upper half

    def is_not(self, position: int, value: int) -> object:
        return self._seccomp.Arg(position, self._seccomp.NE, value)

    def export(self) -> bytes:
        with open(kernel.memfd_create("seccomp"), "w+b") as file:
            self._filter.export_bpf(file)
            file.seek(0)
            return file.read()

    def _add(self, action: int, names: str, conditions: tuple[object, ...]) -> None:
        for name in names.split():
            if self._seccomp.resolve_syscall(self._seccomp.Arch.NATIVE, name) != -1:  # -1: newer than this libseccomp
                self._filter.add_rule(action, name, *conditions)
