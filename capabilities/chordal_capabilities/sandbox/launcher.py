"""A script that runs just before a command. It must start quickly, so it imports little.

`listen FD COMMAND...` runs inside bubblewrap. It opens the proxy's port there and hands it out.
`confine FDS COMMAND...` applies Landlock and seccomp to the command, and stays as its parent.
`confine-old FDS COMMAND...` is for Linux before 6.12, where seccomp must do more of the work.
"""

import os
import struct
import sys
from _signal import SIG_DFL, SIGKILL, SIGPIPE, SIGXFSZ, signal  # type: ignore[import-not-found]
from _socket import SCM_RIGHTS, SOL_SOCKET, socket, socketpair

MACHINES = ("x86_64", "aarch64")
MFD_CLOEXEC = 1
_CALLS = {
    "audit": (0xC000003E, 0xC00000B7),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "connect": (42, 203),
    "setsockopt": (54, 208),
    "setsid": (112, 157),
    "setpgid": (109, 154),
    "seccomp": (317, 277),
    "prlimit64": (302, 261),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "shmget": (29, 194),
    "shmat": (30, 196),
    "msgget": (68, 186),
    "msgsnd": (69, 189),
    "msgrcv": (70, 188),
    "semget": (64, 190),
    "semop": (65, 193),
    "kill": (62, 129),
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "fcntl": (72, 25),
    "ioctl": (16, 29),
    "truncate": (76, 45),
    "open": (2, -1),
    "openat": (257, 56),
}
_SHARED = "add_key request_key keyctl shmget shmat msgget msgsnd msgrcv semget semop"
_SIGNALS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_IO_URING_SETUP, _OPENAT2, _LANDLOCK_RESTRICT_SELF = 425, 437, 446
_F_SETOWN, _F_SETOWN_EX, _FIOSETOWN, _SIOCSPGRP = 8, 15, 0x8901, 0x8902
_ABSENT = 0x50000 | 38
_ALLOW, _NOTIFY, _PRETEND, _REFUSE = 0x7FFF0000, 0x7FC00000, 0x50000, 0x50000 | 1
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST, _SECOND, _THIRD = 0, 4, 16, 24, 32
_RECEIVE, _REPLY, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103


def _send(channel: int, descriptor: int) -> None:
    sender = socket(fileno=channel)
    sender.sendmsg([b"."], [(SOL_SOCKET, SCM_RIGHTS, struct.pack("i", descriptor))])
    sender.detach()


def _become(command: list[str], port: int | None) -> None:
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY") if port else ():
        os.environ[name] = f"http://127.0.0.1:{port}"
    for ignored in (SIGPIPE, SIGXFSZ):  # By Python, and the command would inherit that.
        signal(ignored, SIG_DFL)
    os.execv(command[0], command)


def listen(channel: int, command: list[str]) -> None:
    listener = socket()
    listener.bind(("127.0.0.1", 0))
    listener.listen(128)
    _send(channel, listener.fileno())
    os.close(channel)
    _become(command, listener.getsockname()[1])


def _call_numbers() -> dict[str, int]:
    machine = MACHINES.index(os.uname().machine)
    return {name: numbers[machine] for name, numbers in _CALLS.items() if numbers[machine] >= 0}


def _filter(calls: dict[str, int], proxied: bool, old: bool) -> bytes:
    """Landlock judges TCP by port alone, and on most kernels no other sockets. So a command gets
    none, except that each TCP socket is one that is already connected to the proxy."""
    Steps = list[tuple[int, int, int, int]]

    def answer(verdict: int) -> Steps:
        return [(_RETURN, 0, 0, verdict)]

    def when(field: int, value: int, then: Steps, mask: int = 0xFFFFFFFF) -> Steps:
        return [(_LOAD, 0, 0, field), (_AND, 0, 0, mask), (_IF_EQUAL, 0, len(then), value), *then]

    def on(name: str, then: Steps) -> Steps:
        return when(_NUMBER, calls[name], then)

    def stream(verdict: int) -> Steps:
        return when(_SECOND, 1, answer(verdict), mask=0xF)

    refuse = answer(_REFUSE)
    steps = [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, 0x40000000), *refuse]  # The x32 calls.
    steps += when(_NUMBER, _IO_URING_SETUP, refuse)
    for name in _SHARED.split():  # Keys and memory that the worker's user shares.
        steps += on(name, refuse)
    steps += on("prlimit64", when(_FIRST, 0, answer(_ALLOW)) + refuse)
    # Nothing leaves the process group, so that one signal ends it all.
    steps += on("setsid", answer(_PRETEND)) + on("setpgid", answer(_PRETEND))
    if old:
        # Landlock doesn't judge signals yet, so the launcher does, and other ways to send one go.
        for name in _SIGNALS:
            steps += on(name, answer(_NOTIFY))
        steps += when(_NUMBER, _PIDFD_SEND_SIGNAL, answer(_ABSENT))
        for command in (_F_SETOWN, _F_SETOWN_EX):
            steps += on("fcntl", when(_SECOND, command, refuse))
        for command in (_FIOSETOWN, _SIOCSPGRP):
            steps += on("ioctl", when(_SECOND, command, refuse))
        # Before 6.2 it also lets a command truncate a file that it may not write.
        steps += on("truncate", refuse) + when(_NUMBER, _OPENAT2, answer(_ABSENT))
        for name, flags in (("open", _SECOND), ("openat", _THIRD)):
            for access in (os.O_RDONLY, os.O_ACCMODE) if name in calls else ():
                truncating = when(flags, os.O_TRUNC | access, refuse, os.O_TRUNC | os.O_ACCMODE)
                steps += on(name, truncating)
    if proxied:
        steps += on("socket", when(_FIRST, 2, stream(_NOTIFY)))
        steps += on("connect", answer(_PRETEND)) + on("setsockopt", answer(_PRETEND))
    steps += on("socket", refuse) + on("socketpair", stream(_ALLOW) + refuse) + answer(_ALLOW)
    steps = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, calls["audit"]), *refuse, *steps]
    return b"".join(struct.pack("HBBI", *step) for step in steps)


def libc(function: str, *arguments: object) -> int:
    """Call a function of the C library. Raises `OSError` if it fails.

    A Python that was built against an old C library, as conda's is, has no `os.pidfd_open` and no
    `os.memfd_create`, whatever the machine has.
    """
    import ctypes

    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments)
    if result < 0:
        raise OSError(code := ctypes.get_errno(), f"The sandbox failed: {os.strerror(code)}")
    return result


def pidfd_open(pid: int) -> int:
    return libc("syscall", _PIDFD_OPEN, pid, 0)


def pidfd_kill(pidfd: int) -> None:
    libc("syscall", _PIDFD_SEND_SIGNAL, pidfd, SIGKILL, None, 0)


def _restrict(rules: int, proxied: bool, old: bool) -> int:
    """Returns the descriptor on which the command's requests for sockets and signals arrive."""
    import ctypes

    calls = _call_numbers()
    program = _filter(calls, proxied, old)
    steps = ctypes.create_string_buffer(program)
    libc("prctl", 38, 1, 0, 0, 0)  # No new privileges.
    libc("capset", struct.pack("Ii", 0x20080522, 0), bytes(24))  # And none of root's.
    libc("syscall", _LANDLOCK_RESTRICT_SELF, rules, 0)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(steps))
    return libc("syscall", calls["seccomp"], 1, 8 if proxied or old else 0, header)


def _answer(requests: int, proxy: int | None, group: int) -> None:
    """Serve one system call that the filter has passed on."""
    from fcntl import ioctl

    try:
        request = bytearray(80)
        ioctl(requests, _RECEIVE, request)
        identity, number, first, second = struct.unpack_from("Q8xi12xi4xQ", request)
        if proxy and number == _call_numbers()["socket"]:
            _connect_to_proxy(requests, proxy, identity, second)
        else:
            error = _signal_error(first, group)
            ioctl(requests, _REPLY, bytearray(struct.pack("QqiI", identity, 0, -error, not error)))
    except OSError:
        pass  # The process that asked has gone.


def _signal_error(target: int, group: int) -> int:
    """0 if the target is the command's own process group or in it, or else an errno."""
    try:
        return 0 if target in (0, -group) or (target > 0 and os.getpgid(target) == group) else 1
    except OSError as error:
        return error.errno or 1


def _connect_to_proxy(requests: int, proxy: int, identity: int, kind: int) -> None:
    from fcntl import ioctl

    ours, theirs = socketpair()
    try:
        theirs.setblocking(not kind & os.O_NONBLOCK)
        reply = struct.pack("QIIII", identity, 2, theirs.fileno(), 0, kind & os.O_CLOEXEC)
        ioctl(requests, _ADD_DESCRIPTOR, bytearray(reply))
        _send(proxy, ours.fileno())
    finally:
        ours.close()
        theirs.close()


def confine(
    command: list[str], old: bool, control: int, rules: int, proxy: int | None = None
) -> int:
    """Ends the command and its children when it exits, or when the worker closes `control`."""
    import select

    libc("prctl", 36, 1, 0, 0, 0)  # Orphans come to this process.
    for descriptor in filter(None, (control, rules, proxy)):
        os.set_inheritable(descriptor, False)
    inbox, outbox = socketpair()
    if not (child := os.fork()):
        os.setpgid(0, 0)
        requests = _restrict(rules, bool(proxy), old)
        if proxy or old:
            _send(outbox.fileno(), requests)
        _become(command, 3128 if proxy else None)
    outbox.close()
    events = select.poll()
    events.register(control, select.POLLIN)
    events.register(pidfd_open(child), select.POLLIN)
    requests = -1
    for _, _, data in inbox.recvmsg(1, 64)[1]:  # Nothing comes if there will be no requests.
        events.register(requests := struct.unpack("i", data)[0], select.POLLIN)
    while events.poll() == [(requests, select.POLLIN)]:
        _answer(requests, proxy, child)
    os.killpg(child, SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        while True:
            os.wait()
    except ChildProcessError:
        return code if code >= 0 else 128 - code


if __name__ == "__main__":
    mode, numbers, *words = sys.argv[1:]
    if mode == "listen":
        listen(int(numbers), words)
    os._exit(confine(words, mode == "confine-old", *map(int, numbers.split(","))))
