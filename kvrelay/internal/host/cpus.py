"""Sets of CPUs, in the kernel's list syntax."""

import itertools
import re


class CpuList(tuple[int, ...]):
    """CPU numbers in ascending order. Reads and prints as `0-3,8`."""

    __slots__ = ()

    @classmethod
    def parse(cls, text: str) -> "CpuList":
        cpus: set[int] = set()
        for part in text.split(","):
            match = re.fullmatch(r"\s*(\d{1,5})(?:-(\d{1,5}))?\s*", part)
            if not match or int(match[1]) > int(match[2] or match[1]):
                raise ValueError("expected CPU numbers and ranges, such as 0-3,8")
            cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
        return cls(sorted(cpus))

    def __str__(self) -> str:
        groups = itertools.groupby(enumerate(self), lambda pair: pair[1] - pair[0])
        runs = [[cpu for _, cpu in group] for _, group in groups]
        return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
