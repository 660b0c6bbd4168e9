"""Keeps the suite's code from writing, reaching the network or starting programs. Linux only.

It guards against careless research code, such as a constructor that downloads weights.
"""

import ctypes
import errno
import os
import resource

MEMORY_BYTES = 6 * 2**30

_ALLOW = 0x7FFF0000
_REFUSE = 0x00050000 | errno.EPERM
_MASKED_EQUAL = 7
_REFUSED_CALLS = (
    *("socket", "execve", "execveat", "kill", "ptrace", "io_uring_setup", "setsid", "setpgid"),
    *("creat", "openat2", "truncate", "mkdir", "mkdirat", "mknod", "mknodat", "rmdir"),
    *("unlink", "unlinkat", "rename", "renameat", "renameat2"),
    *("link", "linkat", "symlink", "symlinkat", "chmod", "fchmod", "fchmodat"),
    *("chown", "fchown", "lchown", "fchownat", "utime", "utimes", "utimensat"),
    *("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr"),
)
_POSITION_OF_FLAGS = {"open": 1, "openat": 2}
_WRITING_FLAGS = (os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC)


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


def load_seccomp() -> ctypes.CDLL:
    """Raises `OSError` if libseccomp is missing."""
    return ctypes.CDLL("libseccomp.so.2")


def confine() -> None:
    """Applies to this process and its children, and cannot be undone."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    seccomp = load_seccomp()
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(_ALLOW))

    def refuse(call: str, *conditions: _Comparison) -> None:
        number = seccomp.seccomp_syscall_resolve_name(call.encode())
        array = (_Comparison * len(conditions))(*conditions)
        if seccomp.seccomp_rule_add_array(rules, _REFUSE, number, len(conditions), array):
            raise OSError(f"seccomp cannot refuse {call}")

    for call in _REFUSED_CALLS:
        refuse(call)
    for call, position in _POSITION_OF_FLAGS.items():
        for flag in _WRITING_FLAGS:
            refuse(call, _Comparison(position, _MASKED_EQUAL, flag, flag))
    if seccomp.seccomp_load(rules):
        raise OSError("this kernel refuses seccomp filters")
