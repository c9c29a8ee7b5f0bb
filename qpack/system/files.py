"""Opening, reading, syncing and renaming files. Every failure is an OSError."""

import errno
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

if sys.platform == "win32":
    from . import win32
else:
    import fcntl

# Whether nothing can write to a file that `open_to_read` has opened.
READERS_KEEP_WRITERS_OUT = sys.platform == "win32"
# macOS and Windows refuse to move 2 GiB or 4 GiB in one call.
_MOST_BYTES_AT_ONCE = 1 << 30


def open_to_read(path: Path) -> int:
    """Others may rename or delete the file meanwhile. On Windows, they may not write to it.

    Windows keeps no time that would reveal every write, and this is its way to guard a reader.
    """
    if sys.platform == "win32":
        sharing = win32.FILE_SHARE_READ | win32.FILE_SHARE_DELETE
        return win32.when_free(
            lambda: win32.open_file(path, win32.GENERIC_READ, sharing, win32.OPEN_EXISTING)
        )
    else:
        # If a pipe has taken the file's place, this does not wait for its writer.
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


def open_to_write(path: Path, new_mode: int | None = None) -> int:
    """It follows no link, and may be renamed while it is open. With `new_mode`, it is created."""
    if sys.platform == "win32":
        if path.is_symlink():
            raise OSError(errno.ELOOP, f"{path.name} is a symbolic link")
        return win32.open_file(
            path,
            win32.GENERIC_READ | win32.GENERIC_WRITE,
            win32.FILE_SHARE_READ | win32.FILE_SHARE_WRITE | win32.FILE_SHARE_DELETE,
            win32.OPEN_EXISTING if new_mode is None else win32.OPEN_ALWAYS,
            win32.FILE_FLAG_OPEN_REPARSE_POINT,
        )
    else:
        flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        if new_mode is None:
            return os.open(path, flags)
        return os.open(path, flags | os.O_CREAT, new_mode)


def name_of_open_file(fd: int, path: Path) -> str:
    """A name by which a library opens this same file, even if `path` is not valid UTF-8."""
    return str(path) if sys.platform == "win32" else f"/dev/fd/{fd}"


def read_at(fd: int, out: memoryview, offset: int) -> int:
    """Read some bytes, and give their count. Threads may share the descriptor."""
    if sys.platform == "win32":
        return win32.read_file(fd, out[:_MOST_BYTES_AT_ONCE], offset)
    else:
        return os.preadv(fd, [out[:_MOST_BYTES_AT_ONCE]], offset)


def write_at(fd: int, data: memoryview, offset: int) -> int:
    """Write some bytes, and give their count. Only one thread may use the descriptor."""
    if sys.platform == "win32":
        os.lseek(fd, offset, os.SEEK_SET)
        return os.write(fd, data[:_MOST_BYTES_AT_ONCE])
    else:
        return os.pwrite(fd, data[:_MOST_BYTES_AT_ONCE], offset)


def start_write_back(fd: int, nbytes: int) -> None:
    """Shorten the final sync, and keep a large output from filling the page cache."""
    if sys.platform == "linux":
        os.posix_fadvise(fd, 0, nbytes, os.POSIX_FADV_DONTNEED)


def sync(fd: int) -> None:
    """Wait until the file is on the disk."""
    os.fsync(fd)
    if sys.platform == "darwin":
        # There, fsync leaves the data in the drive's own cache. Network disks have no such call.
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL):
                raise


def require_replaceable(path: Path) -> None:
    """Raise now if `replace` is going to: Windows replaces no file that is open or read-only."""
    if sys.platform == "win32":
        if not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")
        with suppress(FileNotFoundError):
            alone = (path, win32.DELETE, 0, win32.OPEN_EXISTING, win32.FILE_FLAG_OPEN_REPARSE_POINT)
            os.close(win32.when_free(lambda: win32.open_file(*alone)))


def replace(source: Path, target: Path) -> None:
    """Rename atomically. After `sync_folder`, the new name survives a power cut."""
    if sys.platform == "win32":
        win32.when_free(lambda: win32.move_file(source, target), is_denied_while_open=True)
    else:
        source.replace(target)


def sync_folder(folder: Path) -> None:
    """On Windows, `replace` itself waits for the disk."""
    if sys.platform != "win32":
        fd = os.open(folder, os.O_RDONLY)
        try:
            sync(fd)
        finally:
            os.close(fd)


def copy_owner(fd: int, original: os.stat_result) -> None:
    """As far as allowed: setting the group needs membership of it, and the owner needs root."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.fchown(fd, -1, original.st_gid)
            os.fchown(fd, original.st_uid, -1)


def copy_mode(fd: int, original: os.stat_result, adding: int = 0) -> None:
    """Another group gets no more than everyone had. On Windows, a file has its folder's rights."""
    if sys.platform != "win32":
        mode = original.st_mode & 0o777 | adding
        own = os.fstat(fd)
        if own.st_gid != original.st_gid:
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        if mode != stat.S_IMODE(own.st_mode):
            os.fchmod(fd, mode)
