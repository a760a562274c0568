"""The collectives behind torch's own interfaces: a process group backend, DDP and FSDP2."""
