"""Getting messages confirmed: one at a time on the caller's thread, or pipelined."""
