"""Builds the sandbox's seccomp filter, which closes what namespaces and rlimits leave open."""

import errno
import platform
import struct

from paceline.errors import PacelineError

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# Each system call has its number on those two, in that order.
_CLONE = 56, 220
_REFUSED = {
    # With one process, the limit on its memory bounds the whole program.
    "fork": (57, None),
    "vfork": (58, None),
    "clone3": (435, 435),  # Its flags cannot be read here. libc falls back to clone.
    # These hold memory or disk outside that limit.
    "unshare": (272, 97),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "fallocate": (285, 47),
    # These reach past namespaces: to a hypervisor's sockets, the user's keys, or the kernel.
    "socket": (41, 198),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "syslog": (103, 116),
    "io_uring_setup": (425, 425),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "prctl": (157, 167),  # It could cancel the signal that kills it with its parent.
}
_CLONE_THREAD, _X32_BIT = 0x10000, 0x40000000
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_SET, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _FIRST_ARGUMENT_AT = 0, 4, 16
_ALLOW, _REFUSE = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x50000 | errno.ENOSYS)


def seccomp_filter() -> bytes:
    """Returns classic BPF: an operation, how far to skip if true and if false, and an operand."""
    if (machine := platform.machine()) not in _ARCHITECTURES:
        raise PacelineError(f"the sandbox needs Linux on x86_64 or aarch64, not {machine}")
    column = list(_ARCHITECTURES).index(machine)
    program = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_IF_EQUAL, 1, 0, _ARCHITECTURES[machine]), _REFUSE]
    program += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_AT_LEAST, 0, 1, _X32_BIT), _REFUSE]
    for numbers in _REFUSED.values():
        if number := numbers[column]:
            program += [(_IF_EQUAL, 0, 1, number), _REFUSE]
    program += [(_IF_EQUAL, 0, 3, _CLONE[column]), (_LOAD, 0, 0, _FIRST_ARGUMENT_AT)]
    program += [(_IF_SET, 1, 0, _CLONE_THREAD), _REFUSE, _ALLOW]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
