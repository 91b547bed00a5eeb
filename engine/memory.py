"""Virtual memory that costs nothing until it is touched."""

import contextlib
import ctypes
import mmap

import torch

from kvrelay.internal.errors import SetupError

_MAP_NORESERVE = 0x4000  # mmap has it only from Python 3.13
_MADV_POPULATE_WRITE = 23  # from Linux 5.14

_libc = ctypes.CDLL(None)  # mmap's own madvise holds the GIL


class Reservation:
    """A range of address space, as a tensor of bytes.

    Huge pages suit one that fills densely. In a sparse one, each touch would cost 2 MB.
    """

    def __init__(self, size: int, *, huge_pages: bool, memfd: int = -1) -> None:
        """All who map one `memfd`, which has this size, share its memory."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS if memfd < 0 else mmap.MAP_SHARED
        self._discarding = mmap.MADV_DONTNEED if memfd < 0 else mmap.MADV_REMOVE
        try:
            self._mapping = mmap.mmap(memfd, max(size, 1), flags | _MAP_NORESERVE)
        except (OSError, OverflowError) as error:
            raise SetupError(
                f"Cannot reserve {size:,} bytes of address space. "
                "Lower --max-model-len, or check `ulimit -v` and vm.overcommit_memory."
            ) from error
        with contextlib.suppress(OSError):  # not every kernel has huge pages
            self._mapping.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
        self.bytes = torch.frombuffer(self._mapping, dtype=torch.uint8)[:size]

    def populate(self, start: int, size: int) -> None:
        """Takes the page faults now, without the GIL, and changes no byte. Old kernels refuse."""
        before = start % mmap.PAGESIZE
        address = ctypes.c_void_p(self.bytes.data_ptr() + start - before)
        _libc.madvise(address, ctypes.c_size_t(before + size), _MADV_POPULATE_WRITE)

    def discard(self, start: int, size: int) -> None:
        """Gives whole pages back to the system. They read as zeros afterwards."""
        self._mapping.madvise(self._discarding, start, size)
