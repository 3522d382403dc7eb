"""Giving a new file the permissions of the one that it replaces."""

import contextlib
import ctypes
import os
import stat
import sys
from pathlib import Path

_POSIX_ACL = "system.posix_acl_access"
_DACL_SECURITY_INFORMATION = 4
_LARGEST_SECURITY_DESCRIPTOR = 1 << 17


def copy_permissions(old: Path, new: Path) -> None:
    """Gives `new` the mode, access list, group and owner of `old`, as far as this user may.

    On Windows the access list alone says who may read a file.
    """
    if sys.platform == "win32":
        descriptor = ctypes.create_string_buffer(_LARGEST_SECURITY_DESCRIPTOR)
        api, size = ctypes.WinDLL("advapi32"), ctypes.c_uint32(len(descriptor))
        part = _DACL_SECURITY_INFORMATION
        if api.GetFileSecurityW(str(old), part, descriptor, size, ctypes.byref(size)):
            api.SetFileSecurityW(str(new), part, descriptor)
        return
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    for owner in (status.st_uid, -1):  # only root can give a file away
        with contextlib.suppress(OSError):
            os.chown(new, owner, status.st_gid)
            break
    if new.stat().st_gid != status.st_gid:  # another group must not gain what that one had
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # it may have inherited one from the folder
            os.removexattr(new, _POSIX_ACL)
        with contextlib.suppress(OSError):
            os.setxattr(new, _POSIX_ACL, os.getxattr(old, _POSIX_ACL))
    with contextlib.suppress(PermissionError):  # from a file system that has no modes
        new.chmod(mode)
