"""What the kernels call on Windows, by library. A linker there needs to be told of each name."""

IMPORTS = {
    "kernel32": (
        "AcquireSRWLockExclusive",
        "AddVectoredExceptionHandler",
        "CloseHandle",
        "CreateThread",
        "QueryPerformanceCounter",
        "QueryPerformanceFrequency",
        "ReleaseSRWLockExclusive",
        "SetThreadInformation",
        "SleepConditionVariableSRW",
        "UnmapViewOfFile",
        "VirtualAlloc",
        "WakeAllConditionVariable",
    ),
    # The compiler calls it before a large frame, since a stack grows only a page at a time.
    "ntdll": ("__chkstk",),
    # The C library that comes with Windows, and that Python itself uses.
    "ucrtbase": (
        "_aligned_free",
        "_aligned_malloc",
        "fmaf",
        "log1pf",
        "memcmp",
        "memcpy",
        "memmove",
        "memset",
    ),
}
