"""What the operating system provides: processes, hardware, the cache and toolchains."""
